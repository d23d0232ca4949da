"""Resolving the unset settings that depend on the hardware."""

from shardwright.architectures.model_config import ModelConfig
from shardwright.errors import InputError
from shardwright.layout.flops import count_sequence_flops
from shardwright.layout.hardware import Hardware, count_cores, get_host_memory_bytes
from shardwright.layout.rules import CUDA_GRAPH_SETTINGS, compute_min_rank_count
from shardwright.plan.estimate import Estimate, Estimator
from shardwright.plan.machines import ClusterModel, build_cluster_model
from shardwright.plan.search import LayoutSearch
from shardwright.settings.schema import Settings

# In a job this short, model parallelism cannot amortize its set-up time.
SHORT_JOB_SECONDS = 3
_COMPILE_SECONDS = 30
_MAX_CPU_RANKS = 8


def choose_cpu_rank_count(
    settings: Settings, config: ModelConfig | None, sequence_count: int
) -> int:
    """Return the default number of CPU ranks, which is valid for the degrees in `settings`.

    It is one rank per core, up to 8, if each gets a sequence and memory for a model replica.
    """
    parameter_count = config.parameter_count if config else 0
    bytes_per_rank = 2 * (8 * parameter_count + (1 << 29))
    memory_limit = get_host_memory_bytes() // bytes_per_rank
    max_count = min(count_cores(), _MAX_CPU_RANKS, sequence_count, memory_limit)
    multiple = compute_min_rank_count(settings.parallel)
    return max(1, max_count // multiple) * multiple


def count_training_flops(settings: Settings, config: ModelConfig) -> float:
    sequence_count = settings.train.steps * settings.train.global_batch
    return sequence_count * count_sequence_flops(config, settings.data.seq_len)


def should_compile(rank_flops: float, hardware: Hardware, precision: str) -> bool:
    """Return whether compilation saves more time than it takes, on `rank_flops` of work.

    The throughputs are nominal, not measured, so that the decision is deterministic.
    """
    flops_per_second = 2e14 if hardware.device_type == "cuda" else 3e11 * hardware.thread_count
    saved_fraction = 0.4
    if precision == "fp32":
        flops_per_second /= 5
        saved_fraction = 0.1
    return rank_flops / flops_per_second * saved_fraction > _COMPILE_SECONDS


def _resolve_precision(requested: str, hardware: Hardware) -> str:
    is_gpu = hardware.device_type == "cuda"
    half_precision = "bf16" if hardware.supports_bf16 else "fp16"
    if requested == "auto":
        return half_precision if is_gpu or hardware.supports_bf16 else "fp32"
    is_supported = {"bf16": hardware.supports_bf16, "fp8": hardware.supports_fp8}
    if is_gpu and not is_supported.get(requested, True):
        raise InputError(
            f"train.precision = {requested} does not run on {hardware.name}; use {half_precision}"
        )
    return requested


def resolve_for_hardware(settings: Settings, hardware: Hardware, total_flops: float) -> Settings:
    """Resolve the device, precision and compilation for a job of `total_flops` over all ranks.

    Raises `InputError` for a requested feature that `hardware` does not support.
    """
    is_gpu = hardware.device_type == "cuda"
    precision = _resolve_precision(settings.train.precision, hardware)
    compile_mode = settings.train.compile
    if settings.parallel.tp_overlap == "both" and settings.given().get("parallel.tp") != 1:
        if is_gpu and hardware.has_compiler and compile_mode != "off":
            compile_mode = "on"
        elif settings.parallel.tp > 1:
            raise InputError("parallel.tp_overlap = both needs GPUs and compilation; use backward")
        else:
            settings = settings.replace({"parallel.tp": 1})
    if settings.train.cuda_graphs == "on":
        # Of the attention kernels, only the Triton one never synchronizes with the host.
        can_use_triton = hardware.supports_bf16 and hardware.has_compiler and precision != "fp32"
        if is_gpu and not can_use_triton:
            raise InputError("train.cuda_graphs needs Triton, an Ampere or later GPU, and not fp32")
        settings = settings.fill(CUDA_GRAPH_SETTINGS)
    if not hardware.has_compiler:
        compile_mode = "off"
    elif compile_mode == "auto":
        rank_flops = total_flops / settings.parallel.ranks
        compile_mode = "on" if should_compile(rank_flops, hardware, precision) else "off"
    return settings.replace(
        {
            "train.device": hardware.device_type,
            "train.precision": precision,
            "train.compile": compile_mode,
        }
    )


def find_best_layouts(search: LayoutSearch, step_count: float, count: int) -> list[Estimate]:
    """Return up to `count` layouts for a job of `step_count` steps, fastest first.

    If no layout fits, return the one that comes closest.
    """
    if step_count * search.compute_min_step_seconds() < SHORT_JOB_SECONDS:
        simplest = search.find_simplest(count)
        if simplest and step_count * simplest[0].step_seconds < SHORT_JOB_SECONDS:
            return simplest
    return search.find_layouts(count)


def choose_layout(
    settings: Settings,
    config: ModelConfig,
    hardware: Hardware,
    total_flops: float,
    ranks_per_host: int = 8,
) -> Settings:
    """Resolve every setting that depends on `hardware`. A job that does not train has 0 steps."""
    settings = resolve_for_hardware(settings, hardware, total_flops)
    cluster = build_local_cluster_model(settings, hardware, ranks_per_host)
    search = LayoutSearch(settings, Estimator(config, settings, cluster))
    return find_best_layouts(search, settings.train.steps, 1)[0].settings


def build_local_cluster_model(
    settings: Settings, hardware: Hardware, ranks_per_host: int
) -> ClusterModel:
    """Return the model of a cluster whose hosts all have this host's memory."""
    return build_cluster_model(settings, hardware, ranks_per_host, get_host_memory_bytes())
