"""The planner's model of memory and time, compared with published and measured values."""

from types import SimpleNamespace

import pytest
from torch.distributed import pipelining

from shardwright.architectures.config_reader import parse_model_config
from shardwright.architectures.presets import PRESETS
from shardwright.layout.hardware import describe_listed_device
from shardwright.layout.rules import V_SCHEDULES
from shardwright.model.native.decoder import build_unsharded_decoder
from shardwright.plan import schedule
from shardwright.plan.block_cost import Cost, MicroBatchCostModel
from shardwright.plan.estimate import Estimator
from shardwright.plan.framework_profile import SHARDWRIGHT_PROFILE, FrameworkProfile
from shardwright.plan.machines import GIB, build_cluster_model
from shardwright.plan.network import GroupPlacement
from shardwright.plan.state_memory import RankPartition, StateCostModel
from shardwright.settings.load import load_settings
from tests.support import harness, model_configs

LLAMA_8B = parse_model_config(PRESETS["8b"], "8b")
GPT_3 = {
    "model_type": "gpt2",
    "n_layer": 96,
    "n_embd": 12288,
    "n_head": 96,
    "vocab_size": 51200,
    "n_positions": 2048,
}
# PyTorch's names, in the order of the action kinds in `schedule`.
TORCH_ACTION_NAMES = ["FORWARD", "FULL_BACKWARD", "BACKWARD_INPUT", "BACKWARD_WEIGHT"]


def build_job(device="h100", **sections):
    """Return the settings and the cluster model of a job on hosts of 8 devices."""
    defaults = {
        "data.seq_len": 2048,
        "train": {"global_batch": 64, "micro_batch": 1, "precision": "bf16", "compile": "on"},
        "parallel": {"ranks": 8, "zero": 0, "shard": 1},
    }
    settings = load_settings(defaults, sections)
    return settings, build_cluster_model(settings, describe_listed_device(device), 8, 1 << 40)


def estimate_job(config, device="h100", framework=SHARDWRIGHT_PROFILE, **sections):
    settings, cluster = build_job(device, **sections)
    return Estimator(config, settings, cluster, framework).estimate_layout(settings)


@pytest.mark.parametrize(
    ("zero", "paper_gigabytes", "bytes_per_parameter"),
    [(0, 120, 18), (1, 31.4, 6 + 12 / 64), (2, 16.6, 2 + 16 / 64), (3, 1.9, 16 / 64)],
)
def test_state_memory_matches_zero_paper(zero, paper_gigabytes, bytes_per_parameter):
    settings, cluster = build_job(parallel={"ranks": 64, "zero": zero, "shard": 64 if zero else 1})
    partition = RankPartition(Cost(dense_parameters=7.5e9, trained_dense_parameters=7.5e9), 0, 0, 0)

    def estimate_bytes(framework):
        return sum(StateCostModel(settings, cluster, framework).estimate_memory(partition).values())

    paper_framework = FrameworkProfile(gradient_bytes=2, shard_bytes=2)
    assert round(estimate_bytes(paper_framework) / 1e9, 1) == paper_gigabytes
    assert estimate_bytes(SHARDWRIGHT_PROFILE) == pytest.approx(7.5e9 * bytes_per_parameter)


def test_gpt_block_activations_match_published_formulas():
    config = parse_model_config(GPT_3, "")
    length, micro_batch, hidden_size, head_count = 2048, 2, 12288, 96

    def estimate_bytes(tp, recompute, attention_speed=0, **profile):
        settings, cluster = build_job(
            model={"dropout": 0.1}, train={"micro_batch": micro_batch}, parallel={"tp": tp}
        )
        framework = FrameworkProfile(attention_speed=attention_speed, **profile)
        model = MicroBatchCostModel(config, settings, cluster, framework)
        return model.estimate_block(0, recompute).activation_bytes

    residual_size = length * micro_batch * hidden_size
    score_factor = 5 * head_count * length / hidden_size
    assert estimate_bytes(1, "none") == residual_size * (34 + score_factor)
    assert estimate_bytes(8, "none", uses_sequence_parallelism=False) == residual_size * (
        10 + 24 / 8 + score_factor / 8
    )
    assert estimate_bytes(8, "selective", saves_gathered_inputs=False) == 34 * residual_size / 8
    assert estimate_bytes(1, "none", attention_speed=1) == 34 * residual_size
    assert estimate_bytes(1, "full") == 2 * residual_size


@pytest.mark.parametrize(("rank_count", "micro_batch_count"), [(2, 4), (4, 8), (4, 64), (8, 24)])
@pytest.mark.parametrize(
    ("name", "virtual_stages", "bubble_divisor"),
    [
        ("gpipe", 1, 1),
        ("1f1b", 1, 1),
        ("interleaved", 2, 2),
        ("interleaved", 3, 3),
        ("dualpipe", 2, 3),
        ("zero-bubble", 2, 6),
    ],
)
def test_bubble_of_equal_stages_matches_formula(
    name, virtual_stages, bubble_divisor, rank_count, micro_batch_count
):
    ranks = list(range(rank_count))
    stage_ranks = ranks + ranks[::-1] if name in V_SCHEDULES else ranks * virtual_stages
    action_seconds = [(1, 2, 1, 1)] * len(stage_ranks)
    end = schedule.simulate_pipeline(name, micro_batch_count, stage_ranks, action_seconds, 0)
    busy = 3 * virtual_stages * micro_batch_count
    expected = (rank_count - 1) / micro_batch_count / bubble_divisor
    assert (end - busy) / busy == pytest.approx(expected)


@pytest.mark.parametrize(("rank_count", "micro_batch_count"), [(2, 4), (3, 7), (4, 8), (5, 20)])
@pytest.mark.parametrize(
    ("name", "schedule_class"),
    [
        ("interleaved", pipelining.ScheduleInterleaved1F1B),
        ("zero-bubble", pipelining.ScheduleZBVZeroBubble),
        ("dualpipe", pipelining.ScheduleDualPipeV),
    ],
)
def test_action_order_matches_pytorch(name, schedule_class, rank_count, micro_batch_count):
    if name == "interleaved":
        micro_batch_count -= micro_batch_count % (micro_batch_count // rank_count)
    torch_schedule = SimpleNamespace(
        pp_group_size=rank_count,
        _n_microbatches=micro_batch_count,
        n_local_stages=2,
        num_stages=2 * rank_count,
        microbatches_per_round=micro_batch_count // (micro_batch_count // rank_count),
    )
    for rank in range(rank_count):
        operations = schedule_class._calculate_single_rank_operations(torch_schedule, rank)
        expected = [
            (
                TORCH_ACTION_NAMES.index(action.computation_type.name),
                action.stage_index // rank_count,
            )
            for operation in filter(None, operations)
            for action in operation.sub_actions or [operation]
        ]
        actual = [
            (schedule.FORWARD if kind == schedule.PAIRED_FORWARD else kind, stage)
            for kind, stage in schedule.list_actions(name, rank_count, 2, micro_batch_count, rank)
        ]
        assert actual == expected


def test_first_stage_has_most_micro_batches_in_flight():
    counts = [schedule.count_in_flight("1f1b", 4, 16, rank, (1,)) for rank in range(4)]
    assert counts == [[4], [3], [2], [1]]
    assert schedule.count_in_flight("gpipe", 4, 16, 3, (1,)) == [16]
    assert sum(schedule.count_in_flight("zero-bubble", 4, 16, 0, (1, 1))) == 8


def test_tensor_parallelism_is_slow_across_hosts():
    """vTrain's runs with full recompute took 10.5 s with tp = 8, and 20.4 s with tp = 16."""
    config = parse_model_config(GPT_3 | {"n_layer": 40, "n_embd": 6144, "n_head": 48}, "")
    half_host, one_host, two_hosts = (
        estimate_job(
            config,
            "a100-80gb",
            FrameworkProfile(overlapped_transfers=frozenset()),
            parallel={"ranks": 256, "tp": tp},
            train={"global_batch": 1024, "micro_batch": 2, "recompute": "full"},
            cluster={"network_gbps": 800},
        )
        for tp in (4, 8, 16)
    )
    increase_within_host = one_host.step_seconds - half_host.step_seconds
    assert two_hosts.step_seconds - one_host.step_seconds > 5 * increase_within_host
    assert two_hosts.step_seconds > 1.7 * one_host.step_seconds
    assert max(two_hosts.seconds, key=two_hosts.seconds.get) == "tp"


@pytest.mark.parametrize(
    ("preset", "layer_count", "length", "micro_batch", "tokens_per_second", "peak_gib"),
    [("8b", 8, 8192, 2, 38_289, 66.3), ("1b", 16, 4096, 8, 64_007, 60.2)],
)
def test_estimate_matches_measured_h100_runs(
    preset, layer_count, length, micro_batch, tokens_per_second, peak_gib
):
    config = parse_model_config(PRESETS[preset] | {"num_hidden_layers": layer_count}, "")
    train = {"global_batch": 65536 // length, "micro_batch": micro_batch}
    estimate = estimate_job(config, data={"seq_len": length}, train=train, parallel={"ranks": 1})
    assert 65536 / estimate.step_seconds == pytest.approx(tokens_per_second, rel=0.07)
    assert estimate.peak_memory / GIB == pytest.approx(peak_gib, rel=0.02)
    assert estimate.fits


@pytest.mark.parametrize("architecture", model_configs.ARCHITECTURES)
@pytest.mark.parametrize(
    "overrides",
    [{}, {"lora": {"rank": 4, "alpha": 8}}, {"model": {"freeze": ["layers.1", "v_proj"]}}],
)
def test_checkpoint_estimate_counts_every_matrix_of_the_model(architecture, overrides):
    config_keys = harness.BASE_CONFIG | model_configs.ARCHITECTURES[architecture]
    config = parse_model_config(config_keys, architecture)
    settings, cluster = build_job(parallel={"ranks": 1}, data={"seq_len": 16}, **overrides)
    expected = sum(
        parameter.numel() * (12 if parameter.requires_grad else 2)
        for parameter in build_unsharded_decoder(config, settings).parameters()
        if parameter.ndim > 1
    )
    actual = Estimator(config, settings, cluster).estimate_checkpoint_bytes(settings)
    assert actual == pytest.approx(expected)


def test_each_memory_option_reduces_its_part():
    sharded = {"zero": 3, "shard": 8}
    baseline = estimate_job(LLAMA_8B, parallel=sharded)

    def compute_ratio(part, **sections):
        estimate = estimate_job(LLAMA_8B, parallel=sharded, **sections)
        return estimate.memory[part] / baseline.memory[part]

    assert compute_ratio("optimizer", optim={"moments": "bf16"}) == 0.5
    assert 0.5 < compute_ratio("optimizer", optim={"name": "muon"}) < 0.6
    assert compute_ratio("gradients", lora={"rank": 8}) < 0.01
    assert compute_ratio("activations", train={"recompute": "full"}) < 0.1
    half_recomputed = {"recompute": "full", "recompute_share": 0.5}
    assert 0.5 < compute_ratio("activations", train=half_recomputed) < 0.6
    assert compute_ratio("activations", train={"offload_activations": "cpu"}) < 0.1
    offloaded = estimate_job(LLAMA_8B, parallel=sharded, train={"offload": "cpu"})
    total_bytes = offloaded.peak_memory + offloaded.memory["host"]
    assert total_bytes == pytest.approx(baseline.peak_memory, rel=0.01)
    assert offloaded.memory["optimizer"] == 0
    assert offloaded.seconds["offload"] > 0


def build_network(device="h100", **cluster_keys):
    _, cluster = build_job(device, parallel={"ranks": 4096}, cluster=cluster_keys)
    return cluster.network


def test_all_gather_time_depends_on_the_links_it_crosses():
    one_host, eight_hosts = GroupPlacement(8, 8, 8), GroupPlacement(8, 1, 8)
    network = build_network()
    remote_seconds = network.estimate_all_gather(eight_hosts, 1e9)
    assert remote_seconds > 5 * network.estimate_all_gather(one_host, 1e9)
    ethernet = build_network(network="ethernet")
    assert ethernet.estimate_all_gather(eight_hosts, 1e9) > 1.5 * remote_seconds
    assert build_network(network_gbps=320).estimate_all_gather(eight_hosts, 1e10) == pytest.approx(
        10 * network.estimate_all_gather(eight_hosts, 1e10), rel=0.01
    )


def test_oversubscription_slows_all_to_all_but_not_all_gather():
    """A ring leaves each leaf switch once, but nearly all traffic of an all-to-all leaves it."""
    group = GroupPlacement(4096, 8, 256)
    network, oversubscribed = build_network(), build_network(oversubscription=4)
    assert oversubscribed.estimate_all_gather(group, 1e9) == network.estimate_all_gather(group, 1e9)
    all_to_all_seconds = network.estimate_all_to_all(group, 1e9)
    assert oversubscribed.estimate_all_to_all(group, 1e9) > 3.5 * all_to_all_seconds


def test_torus_bandwidth_grows_with_axis_count():
    torus = build_network("tpu-v5p")
    one_axis, three_axes = GroupPlacement(16, 16, 16), GroupPlacement(4096, 4096, 4096)
    one_axis_seconds = torus.estimate_all_gather(one_axis, 1e10)
    assert torus.estimate_all_gather(three_axes, 1e10) < one_axis_seconds / 2.5


def test_group_placement_follows_mesh_order():
    network = build_network()
    parallel = load_settings({"parallel": {"ranks": 4096, "tp": 2, "pp": 8}}, {}).parallel
    assert network.locate_group(parallel, 2) == (2, 2, 2)
    # The other ranks of a host are other stages of the same replica.
    assert network.locate_group(parallel, 256, stride=2) == (256, 1, 16)
