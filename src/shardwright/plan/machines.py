"""The cluster as throughputs and latencies, and the time of a matmul or a transfer on it."""

import math
from dataclasses import dataclass

from shardwright.errors import InputError
from shardwright.layout.hardware import (
    DEVICES,
    DeviceSpec,
    Hardware,
    count_cores,
    get_peak_flops,
    identify_device,
)
from shardwright.plan.measurements import ClusterMeasurements
from shardwright.plan.network import Network, NetworkLink
from shardwright.settings.schema import Settings

GIB = 1 << 30

# docs/cost-model.md says which measurements each of these constants was fitted to.
_GPU_MEMORY_EFFICIENCY = 0.8  # the fraction of the memory bandwidth that a simple kernel reaches
_GPU_LINK_EFFICIENCY = 0.7  # the fraction of a link's bandwidth that a collective reaches
_GPU_FP32_EFFICIENCY = 0.8  # the fraction of the fp32 peak that a large matmul reaches
_GPU_HOP_SECONDS = 2e-6
# The fraction of the nominal bandwidth that is reached, and the latency in seconds.
_NETWORKS = {"infiniband": (0.8, 5e-6), "roce": (0.7, 8e-6), "ethernet": (0.5, 50e-6)}
_TILE_ROWS, _TILE_COLUMNS = 256, 128
_SPLIT_K_DEPTH = 8192
# One core of a recent server, as `probe` measures it. The half-precision figure assumes AMX.
_CPU_CORE_FLOPS = {"fp32": 80e9, "half": 500e9}
_CPU_CORE_BANDWIDTH = 15e9
_LOOPBACK = NetworkLink(bandwidth=1.2e9, latency=160e-6)
# A training step is slower than the probe, because operators write to newly allocated memory and
# ranks reach a collective at different times.
_CPU_MEMORY_EFFICIENCY = 0.56
_CPU_LINK_EFFICIENCY = 0.83
_CPU_LATENCY_FACTOR = 4.2
_CPU_CACHE_BYTES_PER_FLOP = 0.13  # what a core's operators read or write per fp32 FLOP's time
_CPU_ARITHMETIC_FACTOR = 1.03  # the throughput of the arithmetic alone over the whole matmul's


@dataclass(frozen=True)
class ClusterModel:
    """The resources of one rank, and the network. Rates are in FLOP/s and bytes/s."""

    device: str  # "cpu", or a key of `DEVICES`
    memory_bytes: float
    host_memory_bytes: float  # the rank's share
    peak_flops: float  # the denominator of MFU
    matmul_flops: float  # of a large matmul
    fp8_matmul_flops: float
    memory_bandwidth: float
    network: Network
    compute_unit_count: int = 1
    launch_seconds: float = 25e-6  # the host's time per operator
    min_kernel_seconds: float = 4e-6  # the device's minimum time per operator
    packing_fraction: float = 0.3  # of a matmul's memory traffic, which its arithmetic waits for
    attention_efficiency: float = 0.62  # relative to `matmul_flops`
    interference_fraction: float = 0.2  # the slowdown of compute during an overlapped transfer
    cache_bandwidth: float = 0.0  # of passes over activations, where those stay in a cache
    host_link_bandwidth: float = 0.0
    disk_bandwidth: float = 1e9  # the rank's share

    @property
    def device_type(self) -> str:
        return "cpu" if self.device == "cpu" else "cuda"

    def estimate_matmul(
        self, m: float, n: float, k: float, element_bytes: int, is_fp8: bool = False
    ) -> float:
        """Return the seconds of `[m, k] @ [k, n]`."""
        memory_seconds = (m * k + k * n + m * n) * element_bytes / self.memory_bandwidth
        # The last wave of tiles leaves units idle. If it is the only wave, they split a long k.
        tile_count = math.ceil(m / _TILE_ROWS) * math.ceil(n / _TILE_COLUMNS)
        depth = min(k, _SPLIT_K_DEPTH) if tile_count < self.compute_unit_count else k
        idle_unit_count = -tile_count % self.compute_unit_count
        flops = 2 * (m * n * k + idle_unit_count * _TILE_ROWS * _TILE_COLUMNS * depth)
        compute_seconds = flops / (self.fp8_matmul_flops if is_fp8 else self.matmul_flops)
        seconds = max(compute_seconds + self.packing_fraction * memory_seconds, memory_seconds)
        return seconds + self.min_kernel_seconds

    def estimate_exposed_transfer(self, transfer_seconds: float, compute_seconds: float) -> float:
        """Return the seconds that a transfer adds to `compute_seconds` of concurrent compute."""
        if self.device == "cpu":  # The same cores compute and communicate.
            return transfer_seconds
        overlapped_seconds = min(transfer_seconds, compute_seconds)
        return transfer_seconds - overlapped_seconds * (1 - self.interference_fraction)


def build_cluster_model(
    settings: Settings, hardware: Hardware, ranks_per_host: int, host_memory_bytes: int
) -> ClusterModel:
    """Return the model of a cluster of `hardware`. The ranks and the precision must be resolved.

    The `cluster` keys override the measurements in `cluster.file`, which override `DEVICES`.
    """
    cluster, rank_count = settings.cluster, settings.parallel.ranks
    device = identify_device(hardware, cluster.device)
    spec = DEVICES.get(device)  # None for a CPU
    ranks_per_host = min(ranks_per_host, rank_count)
    precision = "fp32" if settings.train.precision == "fp32" else "half"

    # The rates are those of one GPU, or of one CPU core.
    remote_link = _build_remote_link(settings, spec, ranks_per_host)
    core_fp32_flops = _CPU_CORE_FLOPS["fp32"]
    if spec:
        tflops = spec.fp32_tflops if precision == "fp32" else spec.half_tflops
        peak_flops = get_peak_flops(hardware, settings.train.precision) or 1e12 * tflops
        efficiency = _GPU_FP32_EFFICIENCY if precision == "fp32" else spec.sustained_fraction
        matmul_flops = peak_flops * efficiency
        memory_bandwidth = _GPU_MEMORY_EFFICIENCY * spec.memory_bandwidth * 1e9
        local_link = NetworkLink(_GPU_LINK_EFFICIENCY * spec.link_bandwidth * 1e9, _GPU_HOP_SECONDS)
    else:
        matmul_flops = _CPU_CORE_FLOPS[precision]
        memory_bandwidth = _CPU_CORE_BANDWIDTH
        local_link = _LOOPBACK
    if cluster.file:
        measured = ClusterMeasurements.read(cluster.file)
        if measured.device != device:
            raise InputError(
                f"cluster.file: {cluster.file} was measured on {measured.device}, not {device}"
            )
        measured_threads = 1 if spec else measured.threads
        matmul_flops = measured.matmul.get(precision, 0) / measured_threads or matmul_flops
        core_fp32_flops = measured.matmul.get("fp32", 0) / measured_threads or core_fp32_flops
        memory_bandwidth = measured.bandwidth / measured_threads
        if measured.local:
            local_link = NetworkLink(*measured.local)
        if measured.remote and not cluster.network_gbps:
            remote_link = NetworkLink(*measured.remote)

    memory_bytes = cluster.memory_gib * GIB or hardware.memory_bytes
    host_share_bytes = (cluster.host_memory_gib * GIB or host_memory_bytes) / ranks_per_host
    if spec:
        domain_size = spec.pod_size or ranks_per_host
        network = Network(
            rank_count, domain_size, local_link, remote_link, cluster.oversubscription, spec.fabric
        )
        return ClusterModel(
            device=device,
            memory_bytes=memory_bytes,
            host_memory_bytes=host_share_bytes,
            peak_flops=peak_flops,
            matmul_flops=matmul_flops,
            fp8_matmul_flops=matmul_flops * max(spec.fp8_tflops / spec.half_tflops, 1),
            memory_bandwidth=memory_bandwidth,
            network=network,
            compute_unit_count=spec.compute_unit_count,
            host_link_bandwidth=_GPU_LINK_EFFICIENCY * spec.host_link_bandwidth * 1e9,
        )

    thread_count = min(hardware.thread_count, count_cores() / ranks_per_host)
    rank_flops = matmul_flops * thread_count
    local_link = NetworkLink(
        local_link.bandwidth * _CPU_LINK_EFFICIENCY, local_link.latency * _CPU_LATENCY_FACTOR
    )
    return ClusterModel(
        device=device,
        memory_bytes=memory_bytes,
        host_memory_bytes=host_share_bytes,
        peak_flops=rank_flops,
        matmul_flops=_CPU_ARITHMETIC_FACTOR * rank_flops,
        fp8_matmul_flops=_CPU_ARITHMETIC_FACTOR * rank_flops,
        memory_bandwidth=_CPU_MEMORY_EFFICIENCY * memory_bandwidth * thread_count,
        network=Network(
            rank_count, ranks_per_host, local_link, remote_link, cluster.oversubscription
        ),
        launch_seconds=30e-6,
        min_kernel_seconds=0,
        packing_fraction=0.58,
        attention_efficiency=0.88,
        cache_bandwidth=_CPU_CACHE_BYTES_PER_FLOP * core_fp32_flops * thread_count,
    )


def _build_remote_link(
    settings: Settings, spec: DeviceSpec | None, ranks_per_host: int
) -> NetworkLink:
    """Return one rank's nominal link to other hosts. `spec` is None for a CPU."""
    cluster = settings.cluster
    if "network" in cluster.model_fields_set:
        efficiency, latency = _NETWORKS[cluster.network]
    elif spec is None or spec.fabric == "pcie":
        efficiency, latency = _NETWORKS["ethernet"]
    else:
        efficiency, latency = _NETWORKS["infiniband"]
    default_gbps = spec.network_gbps if spec else 10 / ranks_per_host
    gbps = cluster.network_gbps / ranks_per_host or default_gbps
    return NetworkLink(efficiency * gbps * 1e9 / 8, latency)
