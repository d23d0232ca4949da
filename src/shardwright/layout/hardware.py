"""Device data sheets, and detection of the local hardware. docs/cost-model.md cites the sources."""

import contextlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardwright.errors import InputError, format_suggestion


class DeviceSpec(NamedTuple):
    """A data sheet. Throughputs are for dense matmuls, and bandwidths are GB/s in one direction."""

    product_name: str  # a substring of the name that the driver reports
    half_tflops: float  # in bf16, or in fp16 on a device without bf16
    fp32_tflops: float
    fp8_tflops: float
    memory_gib: float
    memory_bandwidth: float
    compute_unit_count: int  # each unit computes one tile of a matmul at a time
    link_bandwidth: float  # to the other devices of the host; on a torus, to one neighbour
    host_link_bandwidth: float
    network_gbps: float  # the device's share of a typical host's network
    sustained_fraction: float  # of `half_tflops`, in large matmuls within the power limit
    supports_bf16: bool = True
    fabric: str = "switch"  # or "pcie", "mesh" (a link to each peer) or "torus"
    pod_size: int = 0  # the device count of the largest torus


# If a device name contains several product names, the first entry applies.
# fmt: off
DEVICES = {
    "h100-pcie": DeviceSpec("H100 PCIe", 756, 51, 1513, 80, 2000, 114, 63, 63, 50, 0.6,
                            fabric="pcie"),
    "h100":      DeviceSpec("H100", 989, 67, 1979, 79.6, 3350, 132, 450, 63, 400, 0.75),
    "h200":      DeviceSpec("H200", 989, 67, 1979, 140, 4800, 132, 450, 63, 400, 0.75),
    "a100-40gb": DeviceSpec("A100-SXM4-40GB", 312, 19.5, 0, 40, 1555, 108, 300, 31, 200, 0.82),
    "a100-80gb": DeviceSpec("A100", 312, 19.5, 0, 80, 2039, 108, 300, 31, 200, 0.82),
    "gb200":     DeviceSpec("GB200", 2500, 80, 5000, 185, 8000, 148, 900, 450, 400, 0.5),
    "b200":      DeviceSpec("B200", 2250, 75, 4500, 179, 8000, 148, 900, 63, 400, 0.5),
    "mi300x":    DeviceSpec("MI300X", 1307, 163, 2615, 192, 5300, 304, 64, 63, 400, 0.5,
                            fabric="mesh"),
    "l40s":      DeviceSpec("L40S", 362, 91.6, 733, 45, 864, 142, 31, 31, 25, 0.7,
                            fabric="pcie"),
    "rtx4090":   DeviceSpec("RTX 4090", 165, 82.6, 330, 24, 1008, 128, 16, 31, 3, 0.95,
                            fabric="pcie"),
    "v100":      DeviceSpec("V100", 125, 15.7, 0, 32, 900, 80, 150, 16, 50, 0.8,
                            supports_bf16=False),
    "tpu-v4":    DeviceSpec("TPU v4", 275, 46, 0, 32, 1200, 8, 45, 16, 50, 0.85,
                            fabric="torus", pod_size=4096),
    "tpu-v5p":   DeviceSpec("TPU v5p", 459, 77, 0, 95, 2765, 8, 90, 16, 50, 0.85,
                            fabric="torus", pod_size=6144),
}
# fmt: on
# The NVL variants are planned as their base models, but their MFU uses their own peak.
_PEAK_TFLOPS = {"H100 NVL": 835, "H200 NVL": 835} | {
    spec.product_name: spec.half_tflops for spec in DEVICES.values()
}


@dataclass(frozen=True)
class Hardware:
    """The resources and capabilities of one rank."""

    device_type: str  # "cpu" or "cuda"
    name: str
    memory_bytes: int
    thread_count: int
    supports_bf16: bool
    supports_fp8: bool
    has_compiler: bool


def count_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def get_local_world_size() -> int:
    """Return the number of this job's ranks on this host."""
    return int(os.getenv("LOCAL_WORLD_SIZE", "1"))


def get_host_memory_bytes() -> int:
    """Return the physical memory, or the cgroup limit of a container or Slurm job if lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for line in _read_text("/proc/self/cgroup").splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount_point, file_name = "/sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):  # cgroup v1
            mount_point, file_name = "/sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        for cgroup in (Path(cgroup_path), *Path(cgroup_path).parents):
            limit = _read_text(f"{mount_point}{cgroup}/{file_name}").strip()
            if limit.isdigit():
                limits.append(int(limit))
    return min(limits)


def _read_text(path: str) -> str:
    """Return the content of `path`, or an empty string if it cannot be read."""
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""


def describe_local_cpu(rank_count: int) -> Hardware:
    """Return the hardware of one of `rank_count` CPU ranks that share this host."""
    cpu_flags = set(_read_text("/proc/cpuinfo").split())
    compiler = os.getenv("CXX", "clang++" if sys.platform == "darwin" else "g++")
    return Hardware(
        device_type="cpu",
        name="CPU",
        memory_bytes=get_host_memory_bytes() // rank_count,
        thread_count=max(1, count_cores() // rank_count),
        supports_bf16=bool({"avx512_bf16", "amx_bf16"} & cpu_flags),
        supports_fp8=False,
        has_compiler=bool(shutil.which(compiler)),
    )


def describe_gpu(
    name: str, memory_bytes: int, compute_capability: float, has_compiler: bool = True
) -> Hardware:
    return Hardware(
        device_type="cuda",
        name=name,
        memory_bytes=memory_bytes,
        thread_count=1,
        supports_bf16=compute_capability >= 8,
        supports_fp8=compute_capability >= 8.9,
        has_compiler=has_compiler,
    )


def detect_local_gpus() -> dict[str, object]:
    """Return the `cluster` keys for this host. It runs `nvidia-smi` to avoid importing torch."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
        gpu_lines = subprocess.check_output(command, text=True, timeout=20).splitlines()
        if (visible_devices := os.getenv("CUDA_VISIBLE_DEVICES")) is not None:
            visible_ids = [gpu for gpu in visible_devices.split(",") if gpu not in ("", "-1")]
            gpu_lines = gpu_lines[: len(visible_ids)]
        if gpu_lines:
            name, memory, compute_capability = gpu_lines[0].split(", ")
            return {
                "device": identify_device(describe_gpu(name, 0, float(compute_capability))),
                "devices_per_host": len(gpu_lines),
                "memory_gib": float(memory.split()[0]) / 1024,
            }
    return {"device": "cpu"}


def describe_listed_device(name: str) -> Hardware:
    """Return the hardware of a rank on the device `DEVICES[name]`."""
    spec = DEVICES[name]
    return Hardware(
        device_type="cuda",
        name=spec.product_name,
        memory_bytes=int(spec.memory_gib * 2**30),
        thread_count=1,
        supports_bf16=spec.supports_bf16,
        supports_fp8=spec.fp8_tflops > 0,
        has_compiler=True,
    )


def check_device_name(name: str) -> None:
    """Raise `InputError` unless `name` is a valid value of `cluster.device`."""
    if name not in ("", "cpu", *DEVICES):
        hint = format_suggestion(name.lower(), DEVICES) or f"; use cpu, {', '.join(DEVICES)}"
        raise InputError(f"cluster.device = {name} is not known{hint}")


def identify_device(hardware: Hardware, fallback_name: str = "") -> str:
    """Return "cpu", or the key of `DEVICES` for `hardware`.

    An unlisted GPU gets `fallback_name` if that is listed, or else a device of its generation.
    """
    if hardware.device_type == "cpu":
        return "cpu"
    for name, spec in DEVICES.items():
        if spec.product_name in hardware.name:
            return name
    if fallback_name in DEVICES:
        return fallback_name
    if hardware.supports_fp8:
        return "l40s"
    return "a100-80gb" if hardware.supports_bf16 else "v100"


def get_peak_flops(hardware: Hardware, precision: str) -> float | None:
    """Return the data sheet's FLOP/s, if known. By convention, FP8 runs use the bf16 peak."""
    if hardware.device_type == "cuda" and precision != "fp32":
        for product_name, tflops in _PEAK_TFLOPS.items():
            if product_name in hardware.name:
                return tflops * 1e12
    return None
