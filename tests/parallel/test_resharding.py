"""Checkpoints that move between layouts, exports of every architecture, `verify`, and errors."""

import itertools
from unittest import mock

import pytest
import torch

import shardwright
from shardwright import InputError
from shardwright.architectures.config_reader import parse_model_config
from shardwright.architectures.presets import PRESETS
from shardwright.data.packing import StoreStream
from shardwright.diagnostics import verify
from shardwright.layout.rules import check_layout
from shardwright.layout.stages import partition_costs, split_into_stages
from shardwright.model.native.experts import Router
from shardwright.model.parallel_hooks import ParallelHooks
from shardwright.parallel.context import RingAttention
from shardwright.parallel.sharded_model import ShardedModel
from shardwright.settings.load import load_settings
from tests.support import harness, model_configs, oracle

ADAMW = {"optim.lr": 1e-3, "optim.eps": 1e-4, "train.steps": 6, "moe.bias_rate": 0.02}
TP_PP = {"parallel.tp": 2, "parallel.pp": 2}
# One run goes through all of these, a step on each.
LAYOUT_SEQUENCE = [
    {"parallel.ep": 4, "parallel.zero": 3},
    {**TP_PP, "parallel.ep": 2, "parallel.schedule": "zero-bubble"},
    {"parallel.cp": 2, "parallel.tp": 2, "parallel.zero": 0},
    {"parallel.pp": 2, "parallel.schedule": "interleaved", "parallel.ep": 2},
    {"parallel.tp": 4},
    {"parallel.shard": 2, "parallel.cp": 2, "parallel.cp_method": "ulysses"},
]


def run_verify(world, settings, has_fault=False):
    finish = ShardedModel.finish_gradients

    def finish_and_scale(self):
        finish(self)
        for shard in self.shards:
            if self.mesh.tp.size() > 1 and shard.name == "layers.1.mlp.router.weight":
                shard.local_grad.mul_(1.01)

    with mock.patch.object(
        ShardedModel, "finish_gradients", finish_and_scale if has_fault else finish
    ):
        return verify.verify_layout(
            world, harness.prepare_job({"train.device": world.device.type, **settings})
        )


def verify_with_bias_drift(world, settings):
    """Verify with one rank's router biases shifted by too little to change any routing."""
    finish = ShardedModel.finish_gradients

    def finish_and_move_biases(model):
        finish(model)
        for shard in model.shards:
            if world.rank == 3 and model.mesh.tp.size() > 1 and not shard.is_trained:
                shard.local.add_(0.001)

    with mock.patch.object(ShardedModel, "finish_gradients", finish_and_move_biases):
        return run_verify(world, settings)


def train_with_overflows(world, settings):
    """In each of the first steps, another rank has one infinite gradient."""
    finish, steps = ShardedModel.finish_gradients, itertools.count()

    def finish_and_overflow(self):
        finish(self)
        if next(steps) == world.rank:
            self.shards[-1].local_grad.view(-1)[0] = torch.inf

    with mock.patch.object(ShardedModel, "finish_gradients", finish_and_overflow):
        return harness.run_training(world, {**settings, "train.stop_after": 4})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("journeys")


@pytest.fixture(scope="module")
def make_settings(inputs, root):
    model_directories = {
        name: str(
            harness.make_model(root / f"model-{name}", **config, tie_word_embeddings=index % 2 == 1)
        )
        for index, (name, config) in enumerate(model_configs.ARCHITECTURES.items())
    }

    def create_settings(architecture, name, changes=()):
        overrides = {
            "model.source": model_directories[architecture],
            "run.dir": str(root / name),
            "train.micro_batch": 2,
        }
        return {**inputs, **ADAMW, **overrides, **dict(changes)}

    return create_settings


@pytest.fixture(scope="module")
def results(make_settings, inputs, root):
    every_step, valid = (
        {"checkpoint.every": 1, "checkpoint.keep": 6},
        {"data.valid": inputs["data.train"]},
    )
    with_dropout = {**TP_PP, "parallel.ep": 2, "model.dropout": 0.2, "train.steps": 2}
    cases = {
        "straight": (
            harness.run_training,
            make_settings("deepseek_v3", "straight", {**every_step, **valid, "parallel.zero": 0}),
        ),
        "validated": (
            harness.run_training,
            make_settings(
                "deepseek_v3", "validated", {**valid, "train.valid_every": 1, "parallel.zero": 0}
            ),
        ),
        "noisy": (harness.run_training, make_settings("deepseek_v3", "noisy", with_dropout)),
        "noisy-1": (
            harness.run_training,
            make_settings("deepseek_v3", "noisy-broken", {**with_dropout, "train.stop_after": 1}),
        ),
        "noisy-2": (
            harness.run_training,
            make_settings("deepseek_v3", "noisy-broken", with_dropout),
        ),
        "bias": (
            harness.run_training,
            make_settings("mixtral", "bias", {"moe.balance": "bias", "parallel.ep": 2}),
        ),
        "bias-tp": (
            harness.run_training,
            make_settings("mixtral", "bias-tp", {"moe.balance": "bias", **TP_PP}),
        ),
        "unbiased": (
            harness.run_training,
            {
                "run.from": str(root / "bias"),
                "run.dir": str(root / "unbiased"),
                "moe.balance": "loss",
                "train.steps": 1,
            },
        ),
        "verified": (run_verify, make_settings("deepseek_v3", "none", {**TP_PP, "parallel.ep": 2})),
        "drifted": (verify_with_bias_drift, make_settings("deepseek_v3", "none", TP_PP)),
        "overflow": (
            train_with_overflows,
            make_settings(
                "mixtral", "overflow", {"parallel.pp": 2, "parallel.ep": 2, "parallel.zero": 2}
            ),
        ),
        "caught": (run_verify, make_settings("deepseek_v3", "none", TP_PP), True),
    }
    for step, changes in enumerate(LAYOUT_SEQUENCE, 1):
        stop = {**every_step, **changes, "train.stop_after": step}
        cases[f"leg-{step}"] = (harness.run_training, make_settings("deepseek_v3", "journey", stop))
        cases[f"eval-{step}"] = (
            harness.run_evaluation,
            {"run.dir": str(root / "straight"), "train.precision": "fp32", **changes},
        )
    for architecture in model_configs.ARCHITECTURES:
        two_steps = {**TP_PP, **valid, "train.steps": 2, "optim.lr": 0.02}
        cases[architecture] = (
            harness.run_training,
            make_settings(architecture, architecture, two_steps),
        )
    return harness.run_on_ranks(4, cases)


def test_one_run_through_six_layouts(results, root):
    assert results["leg-6"][0]["result"].finished
    resharded, baseline = (
        harness.read_checkpoint(root / name / "checkpoints/step-6")
        for name in ("journey", "straight")
    )
    torch.testing.assert_close(resharded, baseline, rtol=0, atol=1e-5)
    assert resharded["weights/layers.1.mlp.router.bias"].abs().max() > 0.01
    for step in range(1, 6):  # what each layout loaded is what the one before saved, bit for bit
        stored = harness.read_checkpoint(root / f"journey/checkpoints/step-{step}")
        loaded = harness.assemble_tensors(
            result["initial"] for result in results[f"leg-{step + 1}"]
        )
        harness.assert_identical(loaded, {name: stored[f"weights/{name}"] for name in loaded})
        moments = harness.assemble_tensors(
            result["moments"] for result in results[f"leg-{step + 1}"]
        )
        harness.assert_identical(
            moments, {key: value for key, value in stored.items() if key.startswith("exp_avg")}
        )


def test_validation_is_the_same_under_every_layout_and_changes_nothing(results, root):
    expected = results["straight"][0]["result"].valid_loss
    scores = [score for step in range(1, 7) for score in results[f"eval-{step}"]]
    assert [score.loss for score in scores] == pytest.approx([expected] * 24, abs=1e-5)
    assert len({score.tokens for score in scores}) == 1
    harness.assert_identical(
        *(
            harness.read_checkpoint(root / name / "checkpoints/step-6")
            for name in ("straight", "validated")
        )
    )


def test_all_ranks_skip_a_step_that_one_overflows_in(results, root):
    start, end = (
        harness.assemble_tensors(result[part] for result in results["overflow"])
        for part in ("initial", "weights")
    )
    harness.assert_identical(start, end)
    assert [line["skipped"] for line in harness.read_metrics(root / "overflow")] == [
        "not finite"
    ] * 4
    saved = harness.read_checkpoint(root / "overflow/checkpoints/step-4")
    assert not any(x.any() for name, x in saved.items() if name.startswith("exp_avg"))


def test_resume_with_dropout_is_bit_identical(results, root):
    assert results["noisy-2"]
    harness.assert_identical(
        *(
            harness.read_checkpoint(root / name / "checkpoints/step-2")
            for name in ("noisy", "noisy-broken")
        )
    )


@pytest.mark.parametrize("architecture", model_configs.ARCHITECTURES)
def test_export_has_the_logits_of_transformers(
    results, make_settings, root, tmp_path, architecture
):
    expected = results[architecture][0]["result"].valid_loss
    out = shardwright.export(root / architecture, tmp_path / "out", dtype="float32")
    _, loading = oracle.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(loading.values())
    samples = StoreStream(
        harness.prepare_job(make_settings(architecture, "none")).samples["train"].store, 16, None
    )
    loss, _ = oracle.compute_mean_loss(oracle.load_model(out), samples.read_rows(range(18), 18))
    assert loss.item() == pytest.approx(expected, abs=1e-5)
    actual_logits, expected_logits = harness.compute_logits(
        make_settings(architecture, "none", {"model.source": str(out)}), oracle.load_model(out)
    )
    torch.testing.assert_close(actual_logits, expected_logits, rtol=0, atol=1e-5)


def test_a_bias_that_the_architecture_cannot_store(results, root, tmp_path):
    assert results["unbiased"]
    a, b = (
        harness.read_checkpoint(root / name / "checkpoints/step-6") for name in ("bias", "bias-tp")
    )
    torch.testing.assert_close(a, b, rtol=0, atol=1e-5)
    with pytest.raises(InputError, match="mixtral format cannot store"):
        shardwright.export(root / "bias", tmp_path / "out")
    assert shardwright.export(root / "unbiased", tmp_path / "out").exists()


def test_verify_passes_a_layout_and_catches_a_wrong_gradient_scale(results):
    valid, invalid = results["verified"][0], results["caught"][0]
    assert (valid.equal, invalid.equal, results["drifted"][0].equal) == (True, False, False)
    assert max(results["drifted"][0].gradients.values()) < valid.tolerance
    caught = {name: error for name, error in invalid.gradients.items() if error > invalid.tolerance}
    assert caught == {"layers.1.mlp.router.weight": pytest.approx(0.01, rel=0.01)}


def test_the_verify_command_shrinks_a_large_model(inputs, tmp_path):
    flags = {
        **inputs,
        "model.source": "360m",
        "parallel.tp": 2,
        "parallel.ranks": 2,
        "train.device": "cpu",
    }
    process = harness.run_cli("verify", flags=flags, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "reduced to 2 layers of hidden size 128" in process.stderr
    assert "self_attn.k_proj.weight" in process.stdout
    assert process.stdout.endswith("EQUAL to one process (limit 1e-04)\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("architecture", "parallel", "message"),
    [
        (
            "llama",
            {"ranks": 6, "tp": 4},
            "tp = 4 does not divide the 6 ranks. Nearest valid: "
            "parallel.ranks = 4 or 8; parallel.tp = 1 or 2 or 3",
        ),
        (
            "llama",
            {"ranks": 8, "tp": 8},
            "more than the model's 4 heads. Nearest valid: parallel.tp = 1 or 2 or 4",
        ),
        ("llama", {"tp": 2, "cp": 4, "cp_method": "ulysses"}, "parallel.cp = 1 or 2"),
        (
            "llama",
            {"pp": 4, "schedule": "dualpipe"},
            "8 stages, from only 4 layers.*parallel.pp = 1 or 2 or 3",
        ),
        (
            "llama",
            {"pp": 2, "schedule": "1f1b", "virtual_stages": 2},
            "parallel.virtual_stages = 1$",
        ),
        (
            "llama",
            {"pp": 2, "schedule": "interleaved", "virtual_stages": 1},
            "virtual_stages = 2 or 3$",
        ),
        ("llama", {"ep": 2}, "needs experts. Nearest valid: parallel.ep = 1$"),
        ("llama", {"ranks": 8, "tp": 2, "shard": 8}, "parallel.shard = 1 or 2 or 4$"),
        ("mixtral", {"ranks": 6, "ep": 3}, "does not divide the 4 experts.*parallel.ep = 1 or 2$"),
        (
            "mixtral",
            {"ranks": 4, "pp": 2, "ep": 4},
            "2 ranks of a stage.*ep = 1 or 2; parallel.ranks = 8",
        ),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest_ones(architecture, parallel, message):
    config = parse_model_config(
        {**harness.BASE_CONFIG, **model_configs.ARCHITECTURES[architecture]}, architecture
    )
    with pytest.raises(InputError, match=message):
        check_layout(load_settings({"parallel": parallel}, {}), config)


def test_stages_are_partitioned_by_cost():
    assert partition_costs([0, 1, 1, 1, 1, 1, 3], 2) == [0, 5, 7]
    assert partition_costs([0, 1, 1, 9], 4) == [0, 1, 2, 3, 4]
    layout = {"pp": 4, "schedule": "dualpipe", "virtual_stages": 2}
    stages = split_into_stages(
        parse_model_config(PRESETS["135m"], ""),
        load_settings({"data.seq_len": 1024, "parallel": layout}, {}),
    )
    assert [layer for stage in stages for layer in stage.layers] == list(range(30))
    assert [stage.rank for stage in stages] == [0, 1, 2, 3, 3, 2, 1, 0]
    assert len(stages[-1].layers) == 0  # the head costs as much as seven layers


def test_the_ring_gives_every_rank_the_same_work():
    def count_pairs(rank):
        ring = RingAttention(mock.Mock(size=lambda: 4, rank=lambda: rank))
        spans = ring.compute_spans(torch.arange(64).repeat(3, 1), 0)
        return (spans[:, 1] - spans[:, 0]).sum(1).tolist()

    assert count_pairs(0) == count_pairs(1) == count_pairs(2) == count_pairs(3)
    assert sum(count_pairs(0)) == 3 * 64 * 65 // 2 // 4


def compute_router_statistics(logits, token_count):
    config = {
        **harness.BASE_CONFIG,
        **model_configs.ARCHITECTURES["mixtral"],
        "num_experts_per_tok": 1,
        "num_hidden_layers": 1,
    }
    settings = load_settings(
        {"moe": {"balance": "loss", "balance_weight": 1}, "train.global_batch": 1}, {}
    )
    router = Router(4, parse_model_config(config, "").experts, settings, ParallelHooks())
    router.weight.data = torch.eye(4)
    return router(
        logits,
        torch.arange(len(logits)),
        (torch.arange(len(logits)) < token_count)[None],
        torch.ones(2),
    ).statistics


def test_the_balance_formula():
    even, collapsed = 50 * torch.eye(4).repeat(2, 1), 50 * torch.eye(4)[[2] * 8]
    assert compute_router_statistics(even, 8).tolist() == pytest.approx([2, 2, 2, 2, 0, 1])
    assert compute_router_statistics(collapsed, 8).tolist() == pytest.approx([0, 0, 8, 0, 0, 4])
    assert (
        compute_router_statistics(torch.cat([even, collapsed]), 8).tolist()
        == compute_router_statistics(even, 8).tolist()
    )
