"""The Triton kernels of the experts: in the interpreter, compiled for each GPU, and on a GPU."""

import os
import subprocess
import sys

import pytest
import torch

from shardwright.architectures.config_reader import parse_model_config
from shardwright.job.settings_resolution import _plan_expert_kernel
from shardwright.model.native import expert_kernel
from shardwright.model.native.experts import RoutedExperts
from shardwright.model.parallel_hooks import ParallelHooks
from shardwright.settings.load import load_settings
from tests.support import harness, model_configs

SHARED_MEMORY_LIMITS = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10}  # SM86 has the smallest


def compute_errors(device, dtype, sizes, ep_size):
    """Return the relative errors of the output and of each gradient.

    With an `ep_size` above 1, the kernels get rows that are already gathered.
    """
    hidden_size, intermediate_size, expert_count, token_count = sizes
    changes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size}
    changes["num_local_experts"] = expert_count
    config = parse_model_config(
        harness.BASE_CONFIG | model_configs.ARCHITECTURES["mixtral"] | changes, ""
    )
    hooks = ParallelHooks()
    hooks.ep.size = ep_size
    experts = RoutedExperts(config, config.experts, False, hooks)
    trials = expert_kernel.create_expert_trials(
        experts, token_count, 2, dtype, torch.device(device)
    )
    expected = [result.double() for result in trials["pytorch"]()]
    assert len(expected) == 6
    pairs = zip(trials["triton"](), expected, strict=True)
    return [float((actual - value).norm() / value.norm()) for actual, value in pairs]


def test_kernels_match_the_reference_in_the_interpreter():
    # Groups of more and of fewer rows than a tile, and sizes that do not fill a tile.
    cases = [((128, 192, 3, 230), 1), ((64, 64, 5, 3), 1), ((192, 64, 3, 70), 2)]
    code = f"import torch; from {__name__} import compute_errors\n"
    code += f"for case in {cases}: print(*compute_errors('cpu', torch.float16, *case))"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=environment, cwd=harness.PROJECT_ROOT, text=True
    )
    errors = [float(word) for word in output.split()]
    assert [error < 3e-3 for error in errors] == [True] * 18


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("sizes", "ep_size"), [((512, 448, 24, 3001), 1), ((192, 64, 5, 7), 2)])
def test_kernels_match_the_reference_on_a_gpu(dtype, sizes, ep_size):
    assert all(error < 1.5e-2 for error in compute_errors("cuda", dtype, sizes, ep_size))


@pytest.mark.parametrize("capability", SHARED_MEMORY_LIMITS)
@pytest.mark.parametrize("name", ["gate_up", "down_backward", "matmul", "weight_gradient"])
def test_kernels_compile_within_shared_memory(name, capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from shardwright.kernels import experts_triton

    kernel = getattr(experts_triton, f"_{name}_kernel")
    tiles = (experts_triton.SMALL_TILES if capability == 80 else experts_triton.LARGE_TILES)[name]
    values = {"EXPERTS": 128, "M": 768, "N": 768, "K": 2048, "TRANSPOSED": False}
    values |= {"ACCUMULATE": True, "BM": tiles.rows, "BN": tiles.columns, "BK": tiles.depth}
    constants = {key: values[key] for key in kernel.arg_names if key in values}

    def get_type(argument):
        if argument in constants:
            return "constexpr"
        if argument.endswith(("_ROWS", "_ENDS")):
            return "*i32"
        return "*fp32" if "ROUTING" in argument or argument == "D_W" else "*bf16"

    signature = {argument: get_type(argument) for argument in kernel.arg_names}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, argument in enumerate(signature)
        if argument not in constants
    }
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": tiles.warp_count, "num_stages": tiles.stage_count},
    )
    assert compiled.metadata.shared <= SHARED_MEMORY_LIMITS[capability]


def test_a_pinned_kernel_that_cannot_run_is_replaced(inputs, tmp_path):
    """A run that was started on a GPU has `moe.kernel = triton` in its settings file."""
    model = harness.make_model(tmp_path / "model", **model_configs.ARCHITECTURES["mixtral"])
    settings = {**inputs, "model.source": str(model), "run.dir": str(tmp_path / "run")}
    settings |= {"moe.kernel": "triton", "train.steps": 1}
    results = harness.run_on_ranks(1, {"pinned": (harness.run_training, settings)})
    assert results["pinned"][0]["result"].finished
    assert 'kernel = "pytorch"' in (tmp_path / "run/settings.toml").read_text()


def test_a_resume_repeats_the_kernel_only_on_the_same_device():
    config = parse_model_config(harness.BASE_CONFIG | model_configs.ARCHITECTURES["mixtral"], "")
    settings = load_settings({"train.device": "cuda", "cluster.device": "h100"}, {})

    def select_kernel(planned):
        return planned.given().get("moe.kernel", "triton")

    def plan_kernel(saved_settings):
        return _plan_expert_kernel(settings, config, saved_settings, select_kernel).moe.kernel

    assert plan_kernel(None) == "triton"
    assert plan_kernel({"cluster.device": "h100", "moe.kernel": "pytorch"}) == "pytorch"
    assert plan_kernel({"cluster.device": "a100", "moe.kernel": "pytorch"}) == "triton"


def test_the_trial_runs_at_the_sizes_of_the_job(tmp_path, monkeypatch):
    """On a CPU, where the fused candidate fails."""
    changes = {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 8}
    config = parse_model_config(
        harness.BASE_CONFIG | model_configs.ARCHITECTURES["mixtral"] | changes, ""
    )
    values = {"data.seq_len": 48, "data.cache": str(tmp_path), "parallel.ranks": 1}
    values |= {"train.global_batch": 2, "train.micro_batch": 2, "train.precision": "bf16"}
    row_counts = []

    def refuse_fused(experts, x, weights, counts, routing):
        row_counts.append((len(counts), len(weights)))
        raise RuntimeError("no GPU")

    monkeypatch.setattr(expert_kernel, "_find_obstacle", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(RoutedExperts, "_apply_fused", refuse_fused)
    settings = load_settings(values, {})
    assert expert_kernel.select_expert_kernel(config, settings, torch.device("cpu")) == "pytorch"
    assert row_counts == [(8, 8 * 16 + 8)]  # 24 rows per expert round down, plus one of padding
