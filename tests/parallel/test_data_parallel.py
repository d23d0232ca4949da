"""Every data-parallel layout and architecture gives the result of one `transformers` process."""

import functools

import pytest
import torch

from tests.support import harness, oracle

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.0}
MODELS = {
    "tied": {"tie_word_embeddings": True},
    "biases": {
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": 1,
        "pad_token_id": 3,
    },
    "llama3": {"rope_scaling": LLAMA3, "rope_theta": 100.0, "head_dim": 12},
    "linear": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 2,
        "rope_scaling": YARN,
    },
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 4,  # on 3 ranks, one holds none of the norms over a head
        "sliding_window": 4,  # ignored without use_sliding_window
        "tie_word_embeddings": True,
    },
    "qwen3-yarn": {
        "model_type": "qwen3",
        "head_dim": 16,
        "rope_parameters": {**YARN, "rope_theta": 50.0, "truncate": False, "beta_fast": 2},
    },
}
ZERO3 = {"parallel.zero": 3}
ADAMW = {"optim.name": "adamw", "optim.lr": 1e-3, "optim.eps": 1e-4, "optim.weight_decay": 0.5}

# By rank count. A global batch of 7 divides by none of them, nor by the micro-batches.
CASES = {
    size: {f"zero{stage}": {"parallel.zero": stage} for stage in range(4)} for size in (1, 2, 3)
}
CASES[1] |= {name: {"model": name} for name in MODELS}
CASES[1]["whole-batch"] = {"train.micro_batch": 7}
CASES[2] |= {
    "selective": {"train.recompute": "selective", "model": "qwen2"},
    "full": {"train.recompute": "full", **ZERO3},
    "compiled": {"train.compile": "on", "model": "qwen2", **ZERO3},
    "momentum": {"optim.momentum": 0.9, "optim.weight_decay": 0.1},
}
CASES[3] |= {
    "tied-clipped": {"model": "tied", "optim.clip": 0.1, "optim.lr": 1.0, **ZERO3},
    "empty-shard": {"model": "qwen3", **ZERO3},
    "idle-rank": {"train.global_batch": 2, **ZERO3},
    **{f"adamw-zero{stage}": {**ADAMW, "parallel.zero": stage} for stage in range(4)},
}
CASES[4] = {
    f"hybrid-zero{stage}": {"parallel.zero": stage, "parallel.shard": 2, "train.micro_batch": 1}
    for stage in (1, 2, 3)
}
CASES[4]["hybrid-tied"] = {"model": "tied", "parallel.shard": 2, "optim.clip": 0.1, **ZERO3}
EXACT_CASES = [(size, name) for size, cases in CASES.items() for name in cases]

CASES[2] |= {
    "bf16": {"train.precision": "bf16", "model": "tied"},
    "fp8": {"train.precision": "fp8", **ZERO3},
    **{
        f"dropout-{recompute}": {"model.dropout": 0.3, "train.recompute": recompute}
        for recompute in ("none", "selective", "full")
    },
}
RANDOM_INIT = {"model": "tied", "model.init": "random", "train.steps": 1}
for size, cases in CASES.items():
    cases["random"] = {**RANDOM_INIT, **ZERO3, "parallel.shard": 2 if size == 4 else size}
VALIDATION_LENGTHS = {"seven": [5, 7, 4, 40, 16, 2, 23], "one": [9]}


@pytest.fixture(scope="module")
def runs(inputs, tmp_path_factory):
    """runs(size) -> (settings by case, results by case). Each rank count starts once."""
    directory = tmp_path_factory.mktemp("layouts")
    models = {
        name: str(harness.make_model(directory / name, **config)) for name, config in MODELS.items()
    }

    @functools.cache
    def run_cases(size):
        settings = {}
        for name, changes in CASES[size].items():
            case_settings = {**inputs, **harness.PLAIN_SGD, "train.micro_batch": 2, **changes}
            case_settings["model.source"] = models.get(
                case_settings.pop("model", None), inputs["model.source"]
            )
            settings[name] = {**case_settings, "run.dir": str(directory / f"{size}-{name}")}
        cases = {name: (harness.run_training, case) for name, case in settings.items()}
        for name, lengths in VALIDATION_LENGTHS.items():
            data = harness.make_data(directory / f"{name}.jsonl", lengths, seed=3)
            settings[name] = {**inputs, **ZERO3, "data.valid": str(data), "train.micro_batch": 1}
            cases[name] = (harness.run_evaluation, settings[name])
        return settings, harness.run_on_ranks(size, cases)

    return run_cases


@pytest.mark.parametrize(("size", "name"), EXACT_CASES)
def test_equals_one_process(runs, size, name):
    settings, results = runs(size)
    oracle.assert_equal(settings[name], results[name])


@pytest.mark.parametrize(("name", "error"), [("bf16", 0.04), ("fp8", 0.4)])
def test_reduced_precision_is_near(runs, name, error):
    settings, results = runs(2)
    oracle.assert_near(settings[name], results[name], error)


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_recompute_reuses_dropout_masks(runs, recompute):
    _, results = runs(2)
    plain, recomputed, no_dropout = (
        harness.assemble_tensors(result["gradients"] for result in results[name])
        for name in ("dropout-none", f"dropout-{recompute}", "zero1")
    )
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=1e-6)
    assert not torch.allclose(plain["norm.weight"], no_dropout["norm.weight"], atol=1e-3)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_random_weights_do_not_depend_on_the_layout(runs, size):
    single_rank, multi_rank = (
        harness.assemble_tensors(result["initial"] for result in runs(rank_count)[1]["random"])
        for rank_count in (1, size)
    )
    harness.assert_identical(single_rank, multi_rank)
    harness.assert_rows_distinct(multi_rank)
    assert multi_rank["embed_tokens.weight"].std() == pytest.approx(0.1, rel=0.05)
    assert "lm_head.weight" not in multi_rank


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("name", VALIDATION_LENGTHS)
def test_validation_counts_each_target_once(runs, size, name):
    settings, results = runs(size)
    job = harness.prepare_job({**settings[name], "run.dir": "/nonexistent"})
    samples = job.samples["valid"]
    rows = samples.read_rows(range(samples.samples_per_epoch), samples.samples_per_epoch)
    loss, count = oracle.compute_mean_loss(oracle.load_model(settings[name]["model.source"]), rows)
    for result in results[name]:
        assert (result.loss, result.tokens) == (pytest.approx(loss.item(), abs=1e-5), count)
