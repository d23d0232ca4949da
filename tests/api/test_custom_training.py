"""`fit` and `start` on any module, compared with a plain PyTorch loop in one process."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright
from shardwright import InputError
from shardwright.checkpoint.full_model import build_transformers_model
from shardwright.data.shuffle import derive_seed
from shardwright.job.custom_task import CustomTask, DatasetSampler
from shardwright.job.preparation import prepare_custom_training
from shardwright.model.block_discovery import find_blocks
from shardwright.settings.load import load_settings
from shardwright.training import tasks
from tests.support import harness, oracle

EXAMPLES_DIRECTORY = harness.PROJECT_ROOT / "examples"
BASE_SETTINGS = {
    "train.steps": 3,
    "train.global_batch": 7,
    "train.precision": "fp32",
    **harness.PLAIN_SGD,
}
BASE_SETTINGS |= {"optim.lr": 0.02, "optim.warmup_steps": 0, "model.source": "custom"}
ADAMW_SETTINGS = {"optim.name": "adamw", "optim.lr": 1e-2, "optim.eps": 1e-4, "optim.clip": 0.5}


class ConditionalLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(5)
        self.main = nn.Linear(5, 5)
        self.rare = nn.Linear(5, 5)

    def forward(self, x, is_special):
        y = self.main(self.norm(x)).tanh()
        return (y + is_special * self.rare(x) if is_special.any() else y), None


class ConditionalModel(nn.Module):
    """Parameters that only some samples use, one that none does, and a buffer that is replaced."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(ConditionalLayer() for _ in range(3))
        self.unused = nn.Linear(2, 1)
        self.layers[2].main.weight = self.layers[1].main.weight
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("shift", torch.randn(5), persistent=False)
        self.register_buffer("was_called", torch.tensor(False))

    def forward(self, x, is_special):
        self.was_called = self.was_called | True
        for layer in self.layers:
            x, _ = layer(x + self.shift, is_special=is_special)
        return self.gain * x


def compute_conditional_loss(model, batch):
    x, is_special, weight = batch
    return (weight * model(x, is_special).sub(x).square().sum(1)).sum(), weight.sum()


def create_task(name):
    """Return the function that builds a model, its dataset and its loss function."""
    sys.path.append(str(EXAMPLES_DIRECTORY))
    if name == "conditional":
        x = torch.randn(21, 5, generator=torch.Generator().manual_seed(0))
        sampler = DatasetSampler(x, 0)
        is_special = torch.zeros(21, 1, dtype=torch.bool)
        is_special[[sampler.get_dataset_index(1), sampler.get_dataset_index(20)]] = True
        dataset = torch.utils.data.TensorDataset(x, is_special, x[:, 0].abs())
        return ConditionalModel, dataset, compute_conditional_loss
    example = importlib.import_module(name)
    if name == "resnet":
        return lambda: example.build_model(4), example.StripeDataset(30, 96), example.compute_loss
    if name == "masked_lm":
        dataset = example.CountingDataset(30)
        return lambda: example.build_model(16, dropout=0), dataset, example.compute_loss
    build_model = example.TwoTowers if name == "two_towers" else example.build_model
    return build_model, example.build_dataset(30), example.compute_loss


def fit_task(world, name, settings):
    build_model, dataset, loss = create_task(name)
    requested = load_settings({**settings, "train.device": world.device.type}, {})
    with harness.open_control_channel(world) as channel:
        return tasks.train(
            world,
            prepare_custom_training(requested, CustomTask(build_model, loss), dataset, dataset),
            channel,
        )


class UnusualModel(nn.Module):
    """Uses in-place operations, sparse gradients, NumPy randomness, weight norm and an RNN.

    `fault` adds one of the behaviors in `FAULT_MESSAGES`, which cannot be trained correctly.
    """

    def __init__(self, fault=""):
        super().__init__()
        layers = (nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)) for _ in range(3))
        self.embedding = nn.Embedding(9, 4, sparse=True)
        self.layers = nn.ModuleList(layers)
        with pytest.warns(FutureWarning):
            self.rnn = nn.GRU(4, 4)
            self.head = nn.utils.weight_norm(nn.Linear(4, 1))
        self.fault = fault
        self.closure = lambda x: self.head(x)

    def forward(self, ids):
        x = self.embedding(ids.add_(1)) * np.random.beta(1, 1)
        layers = self.layers[dist.get_rank() :][:2] if self.fault == "blocks" else self.layers
        for layer in layers:
            x = checkpoint(lambda x, layer=layer: layer(x + 0), x, use_reentrant=False)
        if self.fault == "writes":
            with torch.no_grad():
                torch.mul(self.embedding.weight, 0.9, out=self.embedding.weight)
        return (self.closure if self.fault == "closure" else self.head)(self.rnn(x)[0])


def fit_unusual_model(world, fault, settings):
    task = CustomTask(
        lambda: UnusualModel(fault), lambda model, ids: (model(ids).square().sum(), len(ids))
    )
    with harness.open_control_channel(world) as channel:
        try:
            return tasks.train(
                world,
                prepare_custom_training(load_settings(settings, {}), task, torch.arange(8), None),
                channel,
            )
        except InputError as error:
            return str(error)


def train_reference(name, settings, rank_count):
    """Return the model after three steps in one process, and each step's loss and gradient norm.

    `rank_count` affects only batch norm, whose statistics are computed on each rank.
    """
    build_model, dataset, loss = create_task(name)
    torch.manual_seed(0)
    model = build_model()
    sampler = DatasetSampler(dataset, 0)
    statistics = []
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, settings["optim.lr"])
    if settings["optim.name"] == "adamw":
        groups = [
            {"params": [parameter], "weight_decay": 0.1 * (parameter.ndim > 1)}
            for parameter in trained
        ]
        optimizer = torch.optim.AdamW(groups, settings["optim.lr"], (0.9, 0.95), 1e-4)

    def read_sample(draw_index):
        torch.manual_seed(derive_seed(0, "sample", draw_index))
        return dataset[sampler.get_dataset_index(draw_index)]

    for step in range(3):
        samples = [read_sample(7 * step + index) for index in range(7)]
        shard_count = rank_count if name == "resnet" else 1
        initial_buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
        shard_buffers, results = [], []
        for shard_index in range(shard_count):
            batch = samples[7 * shard_index // shard_count : 7 * (shard_index + 1) // shard_count]
            model.load_state_dict(
                {key: buffer.clone() for key, buffer in initial_buffers.items()},
                strict=False,
                assign=True,
            )
            results.append(loss(model, torch.utils.data.default_collate(batch)))
            shard_buffers.append(dict(model.named_buffers()))
        mean = sum(total for total, _ in results) / sum(count for _, count in results)
        optimizer.zero_grad()
        mean.backward()
        norm = nn.utils.clip_grad_norm_(trained, settings["optim.clip"] or torch.inf)
        optimizer.step()
        means = {
            key: sum(buffers[key] for buffers in shard_buffers) / shard_count
            for key in initial_buffers
            if "running" in key
        }
        model.load_state_dict(means, strict=False)
        statistics.append([mean.item(), norm.item()])
    return model, statistics


CASES = {
    (2, "resnet", "zero-1"): {},
    (3, "resnet", "recomputed"): {
        "parallel.zero": 3,
        "train.recompute": "full",
        "recovery.check_every": 2,
    },
    (2, "masked_lm", "zero-2"): {"parallel.zero": 2, "train.micro_batch": 1},
    (3, "masked_lm", "zero-0"): {"parallel.zero": 0, "train.micro_batch": 2},
    (2, "masked_lm", "disk"): {
        "train.offload": "disk",
        "train.offload_activations": "disk",
        "train.micro_batch": 2,
    },
    (2, "two_towers", "zero-3"): {"parallel.zero": 3},
    (3, "two_towers", "zero-1"): {},
    (2, "preferences", "zero-0"): {"parallel.zero": 0},
    (3, "preferences", "zero-3"): {"parallel.zero": 3, "train.micro_batch": 1},
    (2, "conditional", "zero-1"): {**ADAMW_SETTINGS, "train.micro_batch": 1},
    (3, "conditional", "disk"): {**ADAMW_SETTINGS, "train.offload": "disk", "train.micro_batch": 2},
    (4, "conditional", "hybrid"): {
        **ADAMW_SETTINGS,
        "parallel.zero": 2,
        "parallel.shard": 2,
        "train.micro_batch": 1,
    },
}
FAULT_MESSAGES = {
    "blocks": "called different blocks",
    "closure": "through a closure",
    "writes": "writes to embedding",
}
NEOX_CONFIG = {"model_type": "gpt_neox", "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("any")


@pytest.fixture(scope="module")
def neox_settings(inputs, root):
    source = str(harness.make_model(root / "neox", **NEOX_CONFIG))
    return {
        **inputs,
        **harness.PLAIN_SGD,
        "model.source": source,
        "run.dir": str(root / "neox-run"),
    }


@pytest.fixture(scope="module")
def results(root, neox_settings):
    def build_case(name, run_directory, changes):
        return fit_task, name, {**BASE_SETTINGS, **changes, "run.dir": str(root / run_directory)}

    cases = {rank_count: {} for rank_count in (3, 2, 4)}
    for key, changes in CASES.items():
        cases[key[0]][key] = build_case(key[1], "-".join(map(str, key)), changes)
    cases[3]["before"] = build_case(
        "conditional", "moved", {**ADAMW_SETTINGS, "train.stop_after": 2, "parallel.zero": 3}
    )
    cases[2]["after"] = build_case("conditional", "moved", ADAMW_SETTINGS)
    for precision in ("bf16", "fp16"):
        cases[2][precision] = build_case("masked_lm", precision, {"train.precision": precision})
    cases[2]["muon"] = build_case("conditional", "muon", {"optim.name": "muon"})
    for fault in ("", *FAULT_MESSAGES):
        changes = {
            "run.dir": str(root / f"unusual-{fault}"),
            "recovery.check_every": 3,
            "train.steps": 4,
        }
        cases[2][f"unusual-{fault}"] = fit_unusual_model, fault, {**BASE_SETTINGS, **changes}
    cases[2]["neox"] = (
        harness.run_training,
        {**neox_settings, "parallel.zero": 3, "train.micro_batch": 2},
    )
    all_results = harness.CaseResults()
    for rank_count, rank_cases in cases.items():
        case_results = harness.run_on_ranks(rank_count, rank_cases)
        all_results |= case_results
        all_results.errors |= case_results.errors
    return all_results


def assert_matches_reference(run_directory, name, settings, rank_count):
    expected_model, statistics = train_reference(name, settings, rank_count)
    actual_statistics = [
        [metrics["loss"], metrics["grad_norm"]] for metrics in harness.read_metrics(run_directory)
    ]
    torch.testing.assert_close(
        actual_statistics, statistics, rtol=1e-4 if name == "resnet" else 1e-5, atol=1e-5
    )
    trained = shardwright.load(create_task(name)[0](), run_directory)
    torch.testing.assert_close(trained.state_dict(), expected_model.state_dict(), rtol=0, atol=1e-5)
    return expected_model


@pytest.mark.parametrize("key", CASES, ids=str)
def test_equal_to_one_process(results, root, key):
    rank_count, name, _ = key
    run_directory = root / "-".join(map(str, key))
    valid_loss = results[key][0].valid_loss
    model = assert_matches_reference(
        run_directory, name, {**BASE_SETTINGS, **CASES[key]}, rank_count
    )
    if name in ("conditional", "preferences"):
        _, dataset, loss = create_task(name)
        total, count = loss(model.eval(), dataset.tensors)
        assert valid_loss == pytest.approx((total / count).item(), abs=1e-5)
    assert not (run_directory / "logs/events.jsonl").exists()


def test_resharding_keeps_the_update_count_of_each_parameter(results, root):
    assert results["after"][0].finished
    assert_matches_reference(root / "moved", "conditional", {**BASE_SETTINGS, **ADAMW_SETTINGS}, 2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_close_to_fp32(results, root, precision):
    assert results[precision]
    (loss, norm), *_ = train_reference("masked_lm", BASE_SETTINGS, 1)[1]
    first = harness.read_metrics(root / precision)[0]
    assert loss != first["loss"] == pytest.approx(loss, rel=0.01)
    assert first["grad_norm"] == pytest.approx(norm, rel=0.03)


def test_an_unusual_model_trains_without_a_false_integrity_event(results, root):
    assert results["unusual-"][0].finished
    assert not (root / "unusual-/logs/events.jsonl").exists()


@pytest.mark.parametrize("fault", FAULT_MESSAGES)
def test_a_model_that_would_train_incorrectly_is_an_error(results, fault):
    assert all(FAULT_MESSAGES[fault] in message for message in results[f"unusual-{fault}"])


def test_a_config_cannot_name_code_or_a_pickle():
    named = {"attn_implementation": "someone/kernel", "transformers_weights": "model.bin"}
    config = build_transformers_model(
        {**harness.BASE_CONFIG, **NEOX_CONFIG, **named}, dropout=0.25
    ).config
    assert (config._attn_implementation, config.hidden_dropout) == ("sdpa", 0.25)
    assert not hasattr(config, "transformers_weights")


def test_muon_skips_unused_parameters(results, root):
    assert results["muon"]
    progress = json.loads((root / "muon/checkpoints/step-3/manifest.json").read_text())["progress"]
    assert progress["missed"]["unused.weight"] == 3
    assert progress["missed"]["layers.0.rare.weight"] == 1
    assert "muon/layers.0.main.weight" in harness.read_checkpoint(root / "muon/checkpoints/step-3")


def test_a_transformers_model_masks_across_documents_and_exports(results, neox_settings, tmp_path):
    model = oracle.load_model(neox_settings["model.source"])
    samples = harness.prepare_job(neox_settings).samples["train"]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, metrics in enumerate(harness.read_metrics(neox_settings["run.dir"])):
        optimizer.zero_grad()
        loss, _ = oracle.compute_mean_loss(
            model, samples.read_rows(range(7 * step, 7 * step + 7), 7)
        )
        loss.backward()
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
        if step == 0:
            actual_gradients = harness.assemble_tensors(
                rank["gradients"] for rank in results["neox"]
            )
            expected_gradients = {
                name: parameter.grad for name, parameter in model.named_parameters()
            }
            torch.testing.assert_close(actual_gradients, expected_gradients, rtol=0, atol=1e-5)
        optimizer.step()
    exported = oracle.load_model(
        shardwright.export(neox_settings["run.dir"], tmp_path, dtype="float32")
    )
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=1e-5)
    assert (
        "transformers' own module" in Path(neox_settings["run.dir"], "logs/train.log").read_text()
    )


@pytest.mark.parametrize("name", ["parallel.tp", "parallel.pp", "parallel.cp", "lora.rank"])
def test_a_setting_that_needs_a_native_architecture_is_refused_by_name(
    neox_settings, tmp_path, name
):
    with pytest.raises(InputError, match=f"{name} = 2 needs a native architecture, and gpt_neox"):
        shardwright.train({**neox_settings, name: 2, "run.dir": tmp_path})


def test_blocks_are_found():
    def find_block_classes(name, *classes):
        return [
            type(block).__name__ for block in find_blocks(create_task(name)[0](), list(classes))
        ]

    assert find_block_classes("masked_lm") == ["BertLayer"] * 2
    assert find_block_classes("two_towers") == ["TransformerEncoderLayer"] * 4
    assert find_block_classes("preferences") == ["LlamaDecoderLayer"] * 4
    assert find_block_classes("conditional") == ["ConditionalLayer"]  # the other two share a matrix
    assert find_block_classes("masked_lm", "none") == []
    with pytest.raises(InputError, match="did you mean BertLayer"):
        find_block_classes("masked_lm", "BertLayers")


SCRIPT = """
import contextlib, pytest, torch, shardwright
class LinearModel(torch.nn.Linear):
    pass
def compute_loss(model, batch):
    return (model(batch[0]) - batch[1]).square().sum(), len(batch[0])
x = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
data = torch.utils.data.TensorDataset(x, x @ torch.tensor([[1.0], [2.0], [3.0]]))
settings = {"train.steps": 30, "train.global_batch": 8, "optim.name": "sgd", "optim.lr": 0.1}
settings |= {"optim.clip": 0, "train.precision": "fp32"}
resumable = settings | {"run.dir": "manual-loop"}
torch.manual_seed(0)
fitted, stepped = LinearModel(3, 1), LinearModel(3, 1)
stepped.load_state_dict(fitted.state_dict())
initial_bias = fitted.bias.item()
for model in (fitted, stepped):
    model.bias.register_hook(torch.zeros_like)
result = shardwright.fit(fitted, data, compute_loss, settings, parallel={"ranks": 2}, workers=1)
assert result.finished
with contextlib.suppress(ZeroDivisionError):
    with shardwright.start(stepped, data, compute_loss, settings):
        1 / 0
for _ in range(2):
    with shardwright.start(stepped, data, compute_loss, resumable) as session:
        for batches in session:
            if session.step(*batches)["step"] == 11:
                break
assert fitted.bias.item() == initial_bias
assert session.result.finished and (fitted.weight - torch.tensor([1, 2, 3])).abs().max() < 0.5
torch.testing.assert_close(fitted.state_dict(), stepped.state_dict())
reloaded = LinearModel(3, 1)
with shardwright.start(reloaded, data, compute_loss, resumable):  # The run is already finished.
    torch.testing.assert_close(reloaded.state_dict(), stepped.state_dict())
negated = torch.utils.data.TensorDataset(x, -data.tensors[1])
with pytest.raises(shardwright.InputError, match="the dataset .* has changed"):
    shardwright.fit(LinearModel(3, 1), negated, compute_loss, resumable, parallel={"ranks": 1})
"""


def test_fit_and_start_give_the_same_weights_in_a_script(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert "Resuming after step 11" in process.stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.seq_len": 8}, "data.seq_len is for language models"),
        ({"checkpoint.every": 0}, "checkpoint.every cannot be 0"),
        ({"train.global_batch": 99}, "the dataset has 21 samples"),
        ({"parallel.tp": 2}, "needs a native architecture"),
    ],
)
def test_invalid_settings_for_a_module_are_refused(tmp_path, changes, message):
    build_model, dataset, loss = create_task("conditional")
    with pytest.raises(InputError, match=message):
        shardwright.fit(build_model(), dataset, loss, {**changes, "run.dir": tmp_path / "run"})
    with pytest.raises(InputError, match="a length and indexing"):
        shardwright.fit(build_model, iter(dataset), loss, run={"dir": tmp_path / "run"})
