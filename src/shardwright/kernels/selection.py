"""Choosing a kernel by evidence: it must match the reference, and be the fastest on this device."""

import json
import logging
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from shardwright import files

log = logging.getLogger(__name__)

# Runs one kernel on fixed inputs, and returns its outputs and gradients.
Trial = Callable[[], Sequence[Tensor]]

_TIMED_RUN_COUNT = 5


def select_kernel(
    operation: str,
    shape_class: Mapping[str, object],
    create_trials: Callable[[], dict[str, Trial]],
    tolerance: float,
    device: torch.device,
    cache_directory: Path,
) -> str:
    """Return the name of the fastest trial that matches the first, which is the reference.

    Each result may differ from the reference's by `tolerance`, relative to its norm. The choice is
    cached for `shape_class`, the device, the library versions and the kernels' source.
    """
    import triton

    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    versions = [torch.__version__, triton.__version__]
    key = [operation, shape_class, device_name, versions, files.compute_source_hash("kernels")]
    path = cache_directory / "kernels" / f"{files.compute_digest(key)}.json"
    try:
        return json.loads(path.read_bytes())["kernel"]
    except (OSError, ValueError, KeyError):
        pass  # not cached, or damaged
    trials = create_trials()
    correct_names = _find_correct_trials(operation, trials, tolerance)
    seconds = {name: measure_seconds(trials[name], device) for name in correct_names}
    fastest = min(seconds, key=seconds.__getitem__)
    timings = ", ".join(f"{name} {value * 1e3:.3g} ms" for name, value in seconds.items())
    log.info(f"Selected the {fastest} kernel for {operation} ({timings}).")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path, files.serialize_json({"kernel": fastest, "seconds": seconds}))
    return fastest


def _find_correct_trials(operation: str, trials: dict[str, Trial], tolerance: float) -> list[str]:
    reference_name, *candidate_names = trials
    expected = [result.clone() for result in trials[reference_name]()]
    correct_names = [reference_name]
    for name in candidate_names:
        try:
            pairs = zip(trials[name](), expected, strict=True)
            errors = torch.stack([(a.float() - b).norm() / b.float().norm() for a, b in pairs])
        except Exception as error:  # a compiler can raise any type
            log.warning(
                f"The {name} kernel for {operation} failed, and is not used: {error!r:.200}"
            )
            continue
        if (errors <= tolerance).all():
            correct_names.append(name)
        else:
            log.warning(
                f"The {name} kernel for {operation} is not used: its relative error is "
                f"{errors.max():.2g}, and the tolerance is {tolerance}."
            )
    return correct_names


def measure_seconds(trial: Trial, device: torch.device) -> float:
    """Return the median time of `trial`, which has already run once."""
    durations = []
    for _ in range(_TIMED_RUN_COUNT):
        torch.get_device_module(device).synchronize()
        start_time = time.perf_counter()
        trial()
        torch.get_device_module(device).synchronize()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)
