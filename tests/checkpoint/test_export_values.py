"""An export never holds a weight that is not finite."""

import math
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import shardwright
from shardwright import InputError
from shardwright.checkpoint import tensor_io
from shardwright.checkpoint.export_values import cast_buffer
from tests.support import harness

RELEASED = harness.PROJECT_ROOT / "tests/released/21a394d"


def export_with_value(run_name, output_directory, value, **options):
    """Export a run as if one element of each of its tensors were `value`."""
    read_slices = tensor_io.read_slices

    def read_and_overwrite(paths, slices, location):
        read_slices(paths, slices, location)
        for tensor_slice in slices:
            tensor_slice.tensor.view(-1)[:1] = torch.tensor([value])

    with mock.patch.object(tensor_io, "read_slices", read_and_overwrite):
        return shardwright.export(RELEASED / run_name, output_directory, **options)


@pytest.mark.parametrize(
    ("run_name", "adapter"), [("run-text", False), ("run-gpt_neox", False), ("run-lora", True)]
)
def test_overflow_and_nan_are_refused_and_write_nothing(tmp_path, run_name, adapter):
    output = tmp_path / "out"
    with pytest.raises(InputError, match=r"(weight|bias) has values beyond the range of float16"):
        export_with_value(run_name, output, -1e5, dtype="float16", adapter=adapter)
    with pytest.raises(InputError, match="has values that are not finite"):
        export_with_value(run_name, output, math.nan, adapter=adapter)
    assert not output.exists()

    export_with_value(run_name, output, -1e5, dtype="float32", adapter=adapter)
    (path,) = output.glob("*.safetensors")
    assert min(tensor.min() for tensor in load_file(path).values()) == -1e5


def test_a_buffer_may_be_infinite_but_may_not_overflow():
    assert cast_buffer("bound", torch.tensor([-math.inf]), torch.float16).item() == -math.inf
    with pytest.raises(InputError, match="bound has values beyond the range of float16"):
        cast_buffer("bound", torch.tensor([-math.inf, 1e5]), torch.float16)
