"""`probe`: measures each rank's compute and each link's bandwidth, with all ranks busy."""

import functools
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from shardwright.layout.hardware import count_cores, identify_device
from shardwright.parallel import collectives
from shardwright.parallel.world import World
from shardwright.plan.measurements import (
    ClusterMeasurements,
    ProbeResult,
    describe_slow_outliers,
    describe_socket_fallback,
)

_MEASUREMENT_SECONDS = 0.5  # for each measurement
_MATRIX_SIZE = {"cpu": 1024, "cuda": 8192}
_BUFFER_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 27}  # of fp32, more than the caches hold
_RDMA_DIRECTORY = Path("/sys/class/infiniband")


def _measure_seconds(world: World, function: Callable[[], object]) -> float:
    """Return the seconds per call: the median of five bursts, of equal length on all ranks."""

    def time_burst(call_count: int) -> float:
        world.barrier()
        start = time.perf_counter()
        for _ in range(call_count):
            function()
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / call_count

    time_burst(1)
    call_count = max(1, round(_MEASUREMENT_SECONDS / 5 / max(world.gather_objects(time_burst(2)))))
    return statistics.median(time_burst(call_count) for _ in range(5))


def _measure_matmul_flops(world: World, dtype: torch.dtype) -> float:
    size = _MATRIX_SIZE[world.device.type]
    a = torch.randn(size, size, device=world.device, dtype=dtype)
    b, out = torch.randn_like(a), torch.empty_like(a)
    return 2 * size**3 / _measure_seconds(world, lambda: torch.mm(a, b.T, out=out))


def _measure_links(world: World, rings: list[list[int]]) -> tuple[tuple[float, float], list[str]]:
    """Return the bandwidth and latency of an all-gather in `rings`, and any slow links."""
    backend = "nccl" if world.device.type == "cuda" else "gloo"
    group, _ = dist.new_subgroups_by_enumeration(rings, world.timeout, backend)
    assert isinstance(group, dist.ProcessGroup)  # every rank is in one of the rings
    size, ring = group.size(), next(ring for ring in rings if world.rank in ring)
    part = torch.ones(_BUFFER_ELEMENTS[world.device.type] // 4 // size, device=world.device)
    whole, received = part.repeat(size), torch.empty_like(part)
    small_seconds = _measure_seconds(
        world, lambda: collectives.all_gather_into(whole[:size], part[:1], group)
    )
    large_seconds = _measure_seconds(world, lambda: collectives.all_gather_into(whole, part, group))

    def exchange_with_peer(peer: int | None) -> None:
        if peer is not None:
            transfers = (dist.irecv, received), (dist.isend, part)
            ops = [dist.P2POp(op, x, group=group, group_peer=peer) for op, x in transfers]
            collectives.wait_for_works(dist.batch_isend_irecv(ops))

    pair_bandwidths = {}
    # Ranks exchange in pairs, so that a slow link delays no other.
    for parity in range(min(2, size - 1)):
        peer = group.rank() + (1 if group.rank() % 2 == parity else -1)
        seconds = _measure_seconds(
            world, functools.partial(exchange_with_peer, peer if 0 <= peer < size else None)
        )
        if group.rank() < peer < size:
            pair_bandwidths[f"{world.rank} and {ring[peer]}"] = part.nbytes / seconds
    pair_bandwidths = {
        name: bandwidth
        for bandwidths in world.gather_objects(pair_bandwidths)
        for name, bandwidth in bandwidths.items()
    }
    small_seconds, large_seconds = (
        max(world.gather_objects(seconds)) for seconds in (small_seconds, large_seconds)
    )
    link = (
        (size - 1) * part.nbytes / max(large_seconds - small_seconds, large_seconds / 2),
        small_seconds / (size - 1),
    )
    return link, describe_slow_outliers("The link between ranks {} carries", pair_bandwidths)


def probe_hardware(world: World) -> ProbeResult:
    device, hardware, ranks_per_host = world.device, world.hardware, world.ranks_per_host
    dtypes = {"fp32": torch.float32}
    if hardware.supports_bf16 or device.type == "cuda":
        dtypes["half"] = torch.bfloat16 if hardware.supports_bf16 else torch.float16
    matmul_flops = {
        name: world.gather_objects(_measure_matmul_flops(world, dtype))
        for name, dtype in dtypes.items()
    }
    x, y = torch.ones(2, _BUFFER_ELEMENTS[device.type], device=device)
    add_seconds = _measure_seconds(world, lambda: x.add_(y))
    bandwidth = min(world.gather_objects(3 * x.nbytes / add_seconds))
    host_names = world.gather_objects(socket.gethostname())
    flops_by_rank = {
        f"{rank} on {host_names[rank]}": flops
        for rank, flops in enumerate(list(matmul_flops.values())[-1])
    }
    problems = describe_slow_outliers("Rank {} multiplies", flops_by_rank)

    grid = torch.arange(world.size).view(-1, ranks_per_host)
    links = {}
    with tempfile.TemporaryDirectory() as directory:
        # NCCL reads these at its first use, which is below.
        nccl_log = Path(directory, "nccl")
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(nccl_log))
        for name, rings in (("local", grid), ("remote", grid.T)):
            if rings.shape[1] > 1:
                links[name], link_problems = _measure_links(world, rings.tolist())
                problems += link_problems
        nccl_output = nccl_log.read_text(errors="replace") if nccl_log.exists() else ""
    rdma_devices = sorted(path.name for path in _RDMA_DIRECTORY.glob("*")) if len(grid) > 1 else []
    fallback = describe_socket_fallback(nccl_output, rdma_devices, host_names[world.rank])
    problems += sorted({problem for problem in world.gather_objects(fallback) if problem})
    measurements = ClusterMeasurements(
        device=identify_device(hardware),
        hosts=len(grid),
        devices_per_host=ranks_per_host,
        threads=min(hardware.thread_count, count_cores() / ranks_per_host),
        memory=min(world.gather_objects(hardware.memory_bytes)),
        matmul={
            name: min(values) for name, values in matmul_flops.items()
        },  # a step waits for the slowest
        bandwidth=bandwidth,
        local=links.get("local"),
        remote=links.get("remote"),
    )
    return ProbeResult(measurements, problems)
