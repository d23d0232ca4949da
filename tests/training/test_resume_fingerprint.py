"""A `fit` run resumes with the dataset and loss that it was started with, and no others."""

import dataclasses
import itertools
import random
import runpy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from shardwright import InputError
from shardwright.job.custom_task import CustomTask
from shardwright.job.loss_fingerprint import fingerprint_function
from shardwright.job.preparation import prepare_custom_training
from shardwright.settings.load import load_settings
from shardwright.training import tasks
from shardwright.training.resume_fingerprint import find_difference, fingerprint_dataset
from tests.support import harness

FEATURES = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
LABELS = FEATURES.sum(1, keepdim=True)


@dataclasses.dataclass
class Sample:
    features: np.ndarray
    label: int
    handle: object = dataclasses.field(default_factory=object)


class AugmentedDataset:
    """It draws from the seeded generators, from an unseeded one, and rarely from the system's."""

    def __init__(self, sign=1):
        self.sign, self.generator = sign, np.random.default_rng()

    def __len__(self):
        return len(FEATURES)

    def __getitem__(self, index):
        return {
            "seeded": self.sign * FEATURES[index] + torch.rand(3) * random.random(),
            "unseeded": FEATURES[index].numpy() + self.generator.random(3),
            "flipped": FEATURES[index] * random.SystemRandom().choice([-1, 1, 1, 1]),
        }


def compare_datasets(first, second, collate=None):
    previous = fingerprint_dataset(first, CustomTask(None, None))
    return find_difference(previous, fingerprint_dataset(second, CustomTask(None, None, collate)))


def make_samples(label_offset=0):
    return [Sample(row.numpy(), index + label_offset) for index, row in enumerate(FEATURES)]


SAME_DATASETS = {
    "augmentation": lambda: (AugmentedDataset(), AugmentedDataset()),
    "objects": lambda: (make_samples(), make_samples()),
    "rounding": lambda: (FEATURES, FEATURES.nextafter(torch.tensor(9.0))),
    "moved files": lambda: (["/a/1.png", "/a/2.png"], ["/b/1.png", "/b/2.png"]),
}
CHANGED_DATASETS = {
    "negated": lambda: (TensorDataset(FEATURES, LABELS), TensorDataset(FEATURES, -LABELS)),
    "scaled": lambda: (FEATURES, FEATURES * 1.05),
    "reordered": lambda: (FEATURES, FEATURES.flip(0)),
    "augmented": lambda: (AugmentedDataset(), AugmentedDataset(-1)),
    "objects": lambda: (make_samples(), make_samples(1)),
    "text": lambda: ([{"text": "a"}], [{"text": "b"}]),
    "tokens": lambda: ([list(range(99))], [[*range(98), 0]]),
    "collate": lambda: (FEATURES, FEATURES, lambda samples: -samples[0]),
    "other fields": lambda: ([{"a": 1}], [{"b": 1}]),
}


@pytest.mark.parametrize("name", SAME_DATASETS)
def test_same_dataset_matches(name):
    assert compare_datasets(*SAME_DATASETS[name]()) is None


@pytest.mark.parametrize("name", CHANGED_DATASETS)
def test_changed_dataset_differs(name):
    assert "the dataset" in compare_datasets(*CHANGED_DATASETS[name]())


def test_fingerprinting_keeps_random_state():
    state = torch.get_rng_state()
    fingerprint_dataset(AugmentedDataset(), CustomTask(None, None))
    assert torch.equal(torch.get_rng_state(), state)


SCRIPT = """
import argparse, functools, time, torch
options = argparse.Namespace(weight=2.0, device="cpu", log_every=10)
criterion = torch.nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1)
START, FACTORS = time.time(), {"penalty": 0.5}
def compute_penalty(output):
    return FACTORS["penalty"] * output.square().sum()
class Objective:
    def __init__(self, margin):
        self.margin, self.calls = margin, time.time()
    def __call__(self, output):
        self.calls += 1
        return output.clamp(min=self.margin).sum()
objective = Objective(0.25)
def make_loss(scale):
    def compute(model, batch, power=2, offset=0):
        output = model(batch[0].to(options.device))
        if len(output) % options.log_every == 0:
            print(time.time() - START, output.mean())
        total = criterion(output, batch[1]) + options.weight * compute_penalty(output)
        total.add_(objective(output))
        return scale * total**power + offset, len(output)
    return compute
loss = functools.partial(make_loss(3), offset=1)
"""
HARMLESS_EDITS = [
    ("def make_loss", "\n\n# a comment\ndef make_loss"),
    ("        output = model", '        """A docstring."""  # a comment\n\n        output = model'),
    ("total", "summed"),
    ("criterion(output, batch[1])", "criterion(\n  output,\n  batch[1],\n)"),
    ("log_every=10", "log_every=20"),
    ("output.mean()", "'mean', output.max()"),
    ('"cpu"', '"cuda:1"'),
    ("model, batch,", "model: object, batch: tuple,"),
]
CHANGING_EDITS = [
    ("batch[1]) +", "batch[1]) -"),
    ("weight=2.0", "weight=3.0"),
    ("smoothing=0.1", "smoothing=0.2"),
    ('CrossEntropyLoss(reduction="sum", label_smoothing=0.1)', "NLLLoss(reduction='sum')"),
    ('"penalty": 0.5', '"penalty": 0.6'),
    ("square()", "abs()"),
    ("Objective(0.25)", "Objective(0.5)"),
    ("clamp(min", "clamp(max"),
    ("add_", "sub_"),
    ("make_loss(3)", "make_loss(4)"),
    ("power=2", "power=1"),
    ("offset=1", "offset=2"),
]


@pytest.fixture
def fingerprint_script(tmp_path):
    paths = (tmp_path / f"script_{index}.py" for index in itertools.count())

    def fingerprint_source(source):
        path = next(paths)
        path.write_text(source)
        return fingerprint_function(runpy.run_path(path)["loss"])

    return fingerprint_source


def get_changed_names(first, second):
    return [name for name in first if name in second and first[name] != second[name]]


@pytest.mark.parametrize("edit", HARMLESS_EDITS)
def test_harmless_edit_keeps_loss_fingerprint(fingerprint_script, edit):
    assert edit[0] in SCRIPT
    assert fingerprint_script(SCRIPT.replace(*edit)) == fingerprint_script(SCRIPT)


@pytest.mark.parametrize("edit", CHANGING_EDITS)
def test_changed_loss_differs(fingerprint_script, edit):
    assert get_changed_names(fingerprint_script(SCRIPT.replace(*edit)), fingerprint_script(SCRIPT))


def test_loss_fingerprint_is_same_on_every_python_version(fingerprint_script):
    """Checkpoints store it. This value is that of Python 3.12 and 3.15."""
    assert fingerprint_script(SCRIPT)["the loss function"] == "20fd8dd6c82355c93e11d7dd4519df1f"


def test_lambdas_on_one_line_are_distinguished():
    first, second = (lambda model, x: model(x).sum()), (lambda model, x: model(x).mean())
    assert get_changed_names(fingerprint_function(first), fingerprint_function(second))


def test_loss_without_source_is_compared_by_bytecode():
    sources = "lambda x: x + 1", "\n\nlambda x: (x +\n 1)", "lambda x: x - 1"
    first, moved, changed = (fingerprint_function(eval(source)) for source in sources)
    assert first == moved
    assert get_changed_names(first, changed)


def compute_squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square().sum(), len(batch[0])


def compute_absolute_error(model, batch):
    return (model(batch[0]) - batch[1]).abs().sum(), len(batch[0])


def train_linear_model(world, settings, sign, loss):
    custom_task = CustomTask(nn.Linear(3, 1), loss, loss_fingerprints=fingerprint_function(loss))
    job = prepare_custom_training(
        load_settings(settings, {}), custom_task, TensorDataset(FEATURES, sign * LABELS), None
    )
    world.barrier()
    try:
        with harness.open_control_channel(world) as channel:
            return tasks.train(world, job, channel).step
    except InputError as error:
        return str(error)


def test_run_refuses_other_dataset_and_loss(tmp_path):
    settings = {"train.steps": 4, "train.global_batch": 4, "train.precision": "fp32"}
    settings |= {"model.source": "model", "run.dir": str(tmp_path / "run")}
    branch = settings | {"run.from": settings["run.dir"], "run.dir": str(tmp_path / "branch")}
    arguments = {
        "stopped": (settings | {"train.stop_after": 2}, 1, compute_squared_error),
        "other loss": (settings, 1, compute_absolute_error),
        "resumed": (settings, 1, compute_squared_error),
        "other labels": (settings, -1, compute_squared_error),
        "branched": (branch, -1, compute_absolute_error),
    }
    results = harness.run_on_ranks(
        2, {name: (train_linear_model, *values) for name, values in arguments.items()}
    )
    assert [results[name] for name in ("stopped", "resumed", "branched")] == [
        [2, 2],
        [4, 4],
        [4, 4],
    ]
    assert all("the loss function has changed" in message for message in results["other loss"])
    assert all("the dataset (sample[1]" in message for message in results["other labels"])
