"""A kernel is used only if it matches the reference and is the fastest."""

import pytest
import torch

from shardwright.kernels import selection

CPU = torch.device("cpu")
EXPECTED = torch.arange(1.0, 5.0)


def fail_to_compile():
    raise RuntimeError("out of shared memory")


CANDIDATES = {
    "close": lambda: [EXPECTED * 1.001],
    "wrong": lambda: [EXPECTED * 1.1],
    "nan": lambda: [EXPECTED * torch.nan],
    "incomplete": list,
    "broken": fail_to_compile,
}


def select(name, candidate_seconds, directory, monkeypatch, shape_class=None):
    trials = {"reference": lambda: [EXPECTED], name: CANDIDATES[name]}
    seconds = {trials["reference"]: 1.0, trials[name]: candidate_seconds}
    monkeypatch.setattr(selection, "measure_seconds", lambda trial, _: seconds[trial])
    return selection.select_kernel("sum", shape_class or {}, lambda: trials, 0.01, CPU, directory)


@pytest.mark.parametrize(("seconds", "expected"), [(0.5, "close"), (2.0, "reference")])
def test_the_faster_correct_kernel_is_selected(seconds, expected, tmp_path, monkeypatch):
    assert select("close", seconds, tmp_path, monkeypatch) == expected


@pytest.mark.parametrize("name", ["wrong", "nan", "incomplete", "broken"])
def test_a_faster_kernel_that_fails_is_named_and_not_used(name, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(selection.log, "warning", warnings.append)
    assert select(name, 0.5, tmp_path, monkeypatch) == "reference"
    assert [f"The {name} kernel" in warning for warning in warnings] == [True]


def test_the_choice_is_cached_by_shape_class_and_repeated_after_damage(tmp_path, monkeypatch):
    assert select("close", 0.5, tmp_path, monkeypatch) == "close"
    assert select("close", 2.0, tmp_path, monkeypatch) == "close"
    assert select("close", 2.0, tmp_path, monkeypatch, {"size": 2}) == "reference"
    for path in tmp_path.glob("kernels/*"):
        path.write_text("{")
    assert select("close", 2.0, tmp_path, monkeypatch) == "reference"
