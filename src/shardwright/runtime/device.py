"""The properties and the setup of this process's device."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import shutil
import time
from collections.abc import Callable

import torch

from shardwright.layout.hardware import Hardware, describe_gpu, describe_local_cpu


def describe_device(device: torch.device, local_rank_count: int) -> Hardware:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        compute_capability = float(f"{properties.major}.{properties.minor}")
        return describe_gpu(
            properties.name, properties.total_memory, compute_capability, has_triton()
        )
    name = torch.cpu.get_capabilities().get("cpu_name") or "CPU"
    return dataclasses.replace(
        describe_local_cpu(local_rank_count), name=name, thread_count=torch.get_num_threads()
    )


@functools.cache
def has_triton() -> bool:
    """Return whether Triton is usable. It builds its launchers with the host's C compiler."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return importlib.util.find_spec("triton") is not None and any(map(shutil.which, compilers))


def avoid_preempting() -> None:
    """Use batch scheduling: Gloo's network thread spins on a lock if it preempts the holder."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@functools.cache
def measure_matmul_flops(device: torch.device, dtype: torch.dtype, seconds: float = 0.25) -> float:
    """Return the best FLOP/s of a square matmul, measured for about `seconds`."""
    size = 8192 if device.type == "cuda" else 1024
    a = torch.randn(size, size, generator=torch.Generator(device), device=device, dtype=dtype)
    out = torch.empty_like(a)
    best_seconds = float("inf")
    deadline = None
    while deadline is None or time.perf_counter() < deadline:
        start = time.perf_counter()
        torch.mm(a, a.T, out=out)[0, 0].item()
        best_seconds = min(best_seconds, time.perf_counter() - start)
        deadline = deadline or time.perf_counter() + seconds  # the first call is a warm-up
    return 2 * size**3 / best_seconds


def capture_cuda_graph(
    function: Callable[[], torch.Tensor], device: torch.device
) -> Callable[[], torch.Tensor]:
    """Capture `function` as a CUDA graph, and return a function that replays it.

    Each replay runs the same kernels on the same memory. On a CPU, `function` itself is returned.
    """
    if device.type != "cuda":
        return function
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    random_state = torch.cuda.get_rng_state()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):  # warm-up, as compilation and autotuning cannot be captured
            function()
    # Other threads, such as NCCL's watchdog, continue to call CUDA during the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = function()
    torch.cuda.set_rng_state(random_state)  # so that dropout is the same after a resume

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


def copy_to_device(host_tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `host_tensor` to `device` without waiting for the work that is queued on it."""
    return (
        host_tensor.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda"
        else host_tensor
    )
