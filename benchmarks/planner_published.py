"""The planner's cost model, compared with published training runs.

python benchmarks/planner_published.py RUNS.csv [--rows SOURCE] [--as-shipped]

The file has one row per run, with the columns that `build_case` reads. Each source is scored with
constants that are fitted to the other sources alone, or with --as-shipped, with the package's
constants. A source's framework profile in `SOURCES` follows its description, and is not fitted.
"""

import argparse
import collections
import csv
import statistics
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from workloads import WORKLOADS

from shardwright.architectures.config_reader import parse_model_config
from shardwright.architectures.model_config import ModelConfig
from shardwright.layout.hardware import DEVICES, describe_listed_device
from shardwright.plan.estimate import Estimator
from shardwright.plan.framework_profile import SHARDWRIGHT_PROFILE, FrameworkProfile
from shardwright.plan.machines import GIB, ClusterModel, build_cluster_model
from shardwright.settings.load import load_settings
from shardwright.settings.schema import Settings

MEGATRON = FrameworkProfile(
    saves_gathered_inputs=False,
    materializes_logits=True,
    splits_by_layer_count=True,
    uses_fsdp=False,
    fuses_projections=True,
    launch_factor=3,
    overlapped_transfers=frozenset({"tp-backward"}),
)
TUNED_MEGATRON = replace(
    MEGATRON, overlapped_transfers=frozenset({"dp", "dp-pp", "tp", "tp-backward", "cp"})
)
PRE_FLASH_MEGATRON = replace(
    MEGATRON, attention_speed=0, uses_sequence_parallelism=False, launch_factor=3.5
)
DEEPSPEED = replace(
    PRE_FLASH_MEGATRON,
    gradient_bytes=2,
    accumulates_in_matmul=False,
    overlapped_transfers=frozenset(),
)
FSDP = FrameworkProfile(materializes_logits=True, splits_by_layer_count=True)
# For each source: its framework, whether it fuses elementwise operators, and the default values
# for what its rows omit.
SOURCES = {
    "vtrain": (DEEPSPEED, True, {"zero": 0, "gbps": 800, "dropout": 0.1}),
    "bigscience": (DEEPSPEED, True, {"gbps": 400, "dropout": 0.1}),
    "megatron21": (replace(DEEPSPEED, gradient_bytes=4), True, {"dropout": 0.1}),
    "korthikanti": (PRE_FLASH_MEGATRON, True, {"dropout": 0.1}),
    "simumax": (MEGATRON, True, {"cp_method": "ulysses"}),
    "dgxc": (replace(TUNED_MEGATRON, gradient_bytes=2), True, {}),
    "megatron24": (TUNED_MEGATRON, True, {"zero": 1, "tied": False}),
    "bridge": (TUNED_MEGATRON, True, {"zero": 1}),
    "llama3": (TUNED_MEGATRON, True, {"zero": 1, "virtual_stages": 8, "network": "roce"}),
    "nanotron": (MEGATRON, True, {"network": "roce"}),
    "torchtitan": (FSDP, False, {}),
    "foundry": (replace(FSDP, gradient_bytes=2), False, {}),
    "fms": (replace(FSDP, gradient_bytes=2), False, {}),
}
# These sources use FlashAttention 2, which does not use Hopper's instructions.
FLASH_2_SOURCES = ("nanotron", "torchtitan", "foundry", "fms")
# The constants that are fitted, as scale factors on the package's values.
CONSTANTS = (
    "a100",
    "h100",
    "b200",
    "packing",
    "bandwidth",
    "attention",
    "local",
    "remote",
    "launch",
    "interference",
    "h100 at 500 W",
    "flash 2",
)
# The package's rates for these devices were chosen on the published runs, so a fit starts from the
# H100's sustained fraction instead.
DEVICES_TUNED_ON_RUNS = {"a100": "a100-80gb", "b200": "b200"}
# From docs/performance.md: the workload, precision, micro-batch, tokens/s and GiB on one H100.
SHARDWRIGHT_RUNS = [
    ("gpu-8b-cut", "bf16", 2, 38_289, 66.3),
    ("gpu-8b-cut", "fp8", 2, 46_997, 60.9),
    ("gpu-1b", "bf16", 8, 64_007, 60.2),
    ("gpu-58m", "bf16", 128, 1_088_502, 11.1),
]


class Case(NamedTuple):
    """One published run, with the inputs of its estimate."""

    row: dict
    source: str
    config: ModelConfig
    settings: Settings
    cluster: ClusterModel
    framework: FrameworkProfile


def build_config_keys(row, defaults):
    """Return the content of a config.json for the model of `row`."""
    is_tied = row["arch"] == "gpt" or row["notes"].startswith("tied")
    keys = {
        "num_hidden_layers": int(row["layers"]),
        "hidden_size": int(row["hidden"]),
        "intermediate_size": int(row["ffn"]),
        "num_attention_heads": int(row["heads"]),
        "num_key_value_heads": int(row["kv_heads"]),
        "vocab_size": int(row["vocab"] or 151936),
        "max_position_embeddings": 2048,
        "tie_word_embeddings": defaults.get("tied", is_tied),
    }
    if row["arch"] != "moe":
        return keys | {"model_type": {"gpt": "gpt2", "llama": "llama"}[row["arch"]]}
    keys |= {
        "num_experts": int(row["experts"]),
        "num_experts_per_tok": int(row["top_k"]),
        "moe_intermediate_size": int(row["ffn"]),
    }
    if "MLA" not in row["notes"]:
        return keys | {"model_type": "qwen3_moe", "head_dim": 128}
    is_v2 = "deepseekv2" in row["notes"]
    return keys | {
        "model_type": "deepseek_v3",
        "intermediate_size": 12288 if is_v2 else 18432,
        "n_shared_experts": 2 if is_v2 else 1,
        "first_k_dense_replace": 1,
    }


def build_settings(row, defaults, device, is_fused):
    def read_integer(column):
        return int(row[column] or defaults.get(column, 1))

    rank_count = read_integer("gpus")
    zero = read_integer("zero")
    virtual_stages = 2 if "Interleaved" in row["notes"] else read_integer("virtual_stages")
    shard = 8 if "HSDP" in row["notes"] else rank_count // (read_integer("tp") * read_integer("pp"))
    gbps_text = row["network"].partition(" Gb/s")[0]
    return load_settings(
        {
            "model.dropout": defaults.get("dropout", 0),
            "data.seq_len": read_integer("seq_len"),
            "train.global_batch": read_integer("global_batch"),
            "train.micro_batch": read_integer("micro_batch"),
            "train.precision": "fp8" if row["precision"] == "fp8" else "bf16",
            "train.compile": "on" if is_fused or row["compiled"] == "true" else "off",
            "train.recompute": row["recompute"] or "none",
            "parallel": {name: read_integer(name) for name in ("tp", "cp", "pp", "ep")},
            "parallel.ranks": rank_count,
            "parallel.zero": zero,
            "parallel.shard": shard if zero else 1,
            "parallel.schedule": "interleaved" if virtual_stages > 1 else "1f1b",
            "parallel.virtual_stages": virtual_stages,
            "parallel.cp_method": defaults.get("cp_method"),
            "parallel.tp_overlap": "both" if "async" in row["notes"].lower() else None,
            "cluster.device": device,
            "cluster.network": defaults.get("network"),
            "cluster.network_gbps": int(gbps_text) if gbps_text.isdigit() else defaults.get("gbps"),
        },
        {},
    )


def build_case(row):
    source = row["id"].partition("-")[0]
    framework, is_fused, defaults = SOURCES[source]
    device = row["gpu"][:4].lower().replace("a100", "a100-80gb")
    settings = build_settings(row, defaults, device, is_fused)
    if row["sp"] == "true":
        framework = replace(framework, uses_sequence_parallelism=True)
    if row["precision"] == "bf16" and source == "bigscience":
        framework = replace(framework, gradient_bytes=4)
    if source in FLASH_2_SOURCES and device != "a100-80gb":
        framework = replace(framework, attention_speed=0.65)
    config = parse_model_config(build_config_keys(row, defaults), row["id"])
    cluster = build_cluster_model(settings, describe_listed_device(device), 8, 1 << 40)
    if "HBM2e" in row["gpu"]:  # It has 2.4 TB/s, not 3.35.
        cluster = replace(cluster, memory_bandwidth=cluster.memory_bandwidth * 2.4 / 3.35)
    return Case(row, source, config, settings, cluster, framework)


def build_shardwright_case(name, precision, micro_batch, tokens_per_second, peak_gib):
    workload = WORKLOADS[name]
    settings = load_settings(
        {
            "data.seq_len": workload.seq_len,
            "train.global_batch": workload.sequences_per_rank,
            "train.micro_batch": micro_batch,
            "train.precision": precision,
            "train.compile": "on",
            "parallel": {"ranks": 1, "zero": 1, "shard": 1},
        },
        {},
    )
    row = {
        "id": f"{name} {precision}",
        "group": name,
        "gpu": "H100",
        "oom": "false",
        "step_time_s": workload.sequences_per_rank * workload.seq_len / tokens_per_second,
        "peak_mem_gib": peak_gib,
    }
    config = parse_model_config(workload.config, name)
    cluster = build_cluster_model(settings, describe_listed_device("h100"), 8, 1 << 40)
    return Case(row, "shardwright", config, settings, cluster, SHARDWRIGHT_PROFILE)


def estimate_case(case, log_scales):
    """Estimate `case` with each of `CONSTANTS` scaled by the exponential of its `log_scales`."""
    scales = dict(zip(CONSTANTS, np.exp(log_scales), strict=True))
    cluster, framework = case.cluster, case.framework
    if "500W" in case.row["gpu"]:
        matmul_scale = scales["h100 at 500 W"]
    else:
        matmul_scale = scales[cluster.device[:4].replace("h200", "h100")]
    if 0 < framework.attention_speed < 1:
        framework = replace(
            framework, attention_speed=framework.attention_speed * scales["flash 2"]
        )
    local, remote = cluster.network.local, cluster.network.remote
    network = replace(
        cluster.network,
        local=local._replace(bandwidth=local.bandwidth * scales["local"]),
        remote=remote._replace(bandwidth=remote.bandwidth * scales["remote"]),
    )
    cluster = replace(
        cluster,
        network=network,
        matmul_flops=cluster.matmul_flops * matmul_scale,
        fp8_matmul_flops=cluster.fp8_matmul_flops * matmul_scale,
        packing_fraction=cluster.packing_fraction * scales["packing"],
        memory_bandwidth=cluster.memory_bandwidth * scales["bandwidth"],
        attention_efficiency=cluster.attention_efficiency * scales["attention"],
        launch_seconds=cluster.launch_seconds * scales["launch"],
        interference_fraction=cluster.interference_fraction * scales["interference"],
    )
    return Estimator(case.config, case.settings, cluster, framework).estimate_layout(case.settings)


def compute_residuals(cases, log_scales):
    """Return the logarithm of the predicted over the published step time, for each of `cases`."""
    predicted = [estimate_case(case, log_scales).step_seconds for case in cases]
    published = [float(case.row["step_time_s"]) for case in cases]
    return np.log(np.divide(predicted, published))


def linearize_residuals(cases):
    """Return the residuals with the package's constants, and their finite-difference Jacobian."""
    residuals = compute_residuals(cases, np.zeros(len(CONSTANTS)))
    differences = [
        compute_residuals(cases, 0.1 * direction) - residuals
        for direction in np.eye(len(CONSTANTS))
    ]
    return residuals, np.stack(differences, axis=1) / 0.1


def fit_log_scales(cases, residuals, jacobian, excluded_source=None):
    """Fit by iteratively reweighted least squares, to first order. Each source has equal weight.

    Regularization keeps a constant near its prior if the included sources do not constrain it.
    """
    case_counts = collections.Counter(case.source for case in cases)
    source_weights = np.array(
        [0 if case.source == excluded_source else 1 / case_counts[case.source] for case in cases]
    )
    sustained_fractions = [
        DEVICES[DEVICES_TUNED_ON_RUNS.get(name, "h100")].sustained_fraction for name in CONSTANTS
    ]
    prior = np.log(DEVICES["h100"].sustained_fraction / np.array(sustained_fractions))
    log_scales = prior
    for _ in range(30):
        weights = source_weights / np.maximum(np.abs(residuals + jacobian @ log_scales), 0.03)
        normal_matrix = jacobian.T @ (jacobian * weights[:, None]) + 0.3 * np.eye(len(prior))
        log_scales = np.linalg.solve(
            normal_matrix, 0.3 * prior - jacobian.T @ (residuals * weights)
        )
    return log_scales


def compute_regrets(estimated_cases):
    """Return the slowdown of the predicted best run over the fastest, by group of 3 or more."""
    groups = collections.defaultdict(list)
    for case, estimate in estimated_cases:
        if case.row["step_time_s"]:
            times = estimate.step_seconds, float(case.row["step_time_s"])
            groups[case.row["group"]].append(times)
    regrets = []
    for runs in groups.values():
        if len(runs) < 3:
            continue
        best_prediction = min(predicted for predicted, _ in runs)
        # If the predicted best layout was run several times, its slowest run counts.
        chosen = max(published for predicted, published in runs if predicted == best_prediction)
        regrets.append(chosen / min(published for _, published in runs) - 1)
    return regrets


def format_errors(errors):
    """Return two table cells: the median absolute error, and the median error."""
    if not errors:
        return " | "
    return f"{statistics.median(map(abs, errors)):.1%} | {statistics.median(errors):+.1%}"


def print_case(case, estimate, published_seconds, published_gib):
    parallel, micro_batch = case.settings.parallel, case.settings.train.micro_batch
    parts = [
        f"{part} {seconds / estimate.step_seconds:.0%}"
        for part, seconds in estimate.seconds.items()
        if seconds
    ]
    print(
        f"  {case.row['id']} tp{parallel.tp} cp{parallel.cp} pp{parallel.pp} mb{micro_batch}",
        f"{estimate.step_seconds:.2f} s for {published_seconds},",
        f"{estimate.peak_memory / GIB:.1f} GiB for {published_gib}",
        *parts,
    )


def print_source(source, estimated_cases, show_rows):
    time_errors, memory_errors = [], []
    for case, estimate in estimated_cases:
        published_seconds = float(case.row["step_time_s"] or 0)
        published_gib = float(case.row["peak_mem_gib"] or 0)
        if published_seconds:
            time_errors.append(estimate.step_seconds / published_seconds - 1)
        if published_gib:
            memory_errors.append(estimate.peak_memory / GIB / published_gib - 1)
        if show_rows:
            print_case(case, estimate, published_seconds, published_gib)
    ranking = ""
    if regrets := compute_regrets(estimated_cases):
        by_group = ", ".join(f"{regret:.1%}" for regret in regrets)
        ranking = f"{statistics.mean(regrets):.1%} ({by_group})"
    print(
        f"| {source} | {len(estimated_cases)} | {format_errors(time_errors)} |",
        f"{format_errors(memory_errors)} | {ranking} |",
    )
    oom_fits = [estimate.fits for case, estimate in estimated_cases if case.row["oom"] == "true"]
    if oom_fits:
        print(f"  of {len(oom_fits)} that ran out of memory, {sum(oom_fits)} are predicted to fit")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv")
    parser.add_argument("--rows", nargs="*", default=[], help="sources to show run by run")
    parser.add_argument("--as-shipped", action="store_true")
    args = parser.parse_args()
    with open(args.csv) as file:
        cases = [build_case(row) for row in csv.DictReader(file)]
    cases += [build_shardwright_case(*run) for run in SHARDWRIGHT_RUNS]
    timed_cases = [case for case in cases if case.row["step_time_s"]]
    if not args.as_shipped:
        residuals, jacobian = linearize_residuals(timed_cases)
        scales = np.exp(fit_log_scales(timed_cases, residuals, jacobian))
        terms = [f"{name} {scale:.2f}" for name, scale in zip(CONSTANTS, scales, strict=True)]
        print("Fitted to all, over shipped:", *terms)
    print("| source | runs | time error | bias | memory error | bias | chosen over fastest |")
    for source in (*SOURCES, "shardwright"):
        if args.as_shipped:
            log_scales = np.zeros(len(CONSTANTS))
        else:
            log_scales = fit_log_scales(timed_cases, residuals, jacobian, excluded_source=source)
        estimated_cases = [
            (case, estimate_case(case, log_scales)) for case in cases if case.source == source
        ]
        print_source(source, estimated_cases, show_rows=source in args.rows)


if __name__ == "__main__":
    main()
