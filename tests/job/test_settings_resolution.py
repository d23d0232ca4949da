"""The precedence between the steps that resolve settings, and planning from plain data."""

import pytest

from shardwright import InputError
from shardwright.architectures.config_reader import parse_model_config
from shardwright.architectures.presets import PRESETS
from shardwright.job import settings_resolution
from shardwright.job.layout_planning import HardwareFacts
from shardwright.layout.hardware import describe_listed_device
from shardwright.settings.load import load_settings

CONFIG = parse_model_config(PRESETS["1b"], "1b")


def test_overrides_precede_the_source_which_precedes_the_scheduler():
    requested = settings_resolution.load_request(
        {"cluster.hosts": 2, "optim.lr": 0.1},
        {"optim": {"lr": 0.2}},
        scheduler_defaults={"cluster.hosts": 3, "cluster.min_hosts": 1},
        external_world_size=4,
    )
    expected = {"cluster.hosts": 2, "cluster.min_hosts": 1, "optim.lr": 0.2, "parallel.ranks": 4}
    assert requested.given() == expected
    with pytest.raises(InputError, match="the launcher started 4"):
        settings_resolution.load_request({"parallel.ranks": 2}, {}, {}, 4)


@pytest.mark.parametrize(
    ("values", "previous_rank_count", "expected"),
    [({}, 0, 8), ({}, 4, 4), ({"parallel.ranks": 2}, 4, 2)],
)
def test_a_requested_rank_count_precedes_the_previous_one_and_the_gpu_count(
    values, previous_rank_count, expected
):
    settings = settings_resolution.plan_rank_count(
        load_settings(values, {}),
        CONFIG,
        sequence_count=32,
        gpu_count=8,
        is_multi_host=False,
        previous_rank_count=previous_rank_count,
    )
    assert (settings.parallel.ranks, settings.train.device) == (expected, "cuda")


def test_planning_needs_no_ranks_and_keeps_the_values_of_earlier_steps():
    requested = load_settings({"train.steps": 1000, "train.micro_batch": 1, "optim.lr": 0.5}, {})
    settings = settings_resolution.apply_model_defaults(requested, CONFIG)
    settings = settings_resolution.apply_schedule_defaults(settings, CONFIG, 100, False)
    facts = HardwareFacts(
        describe_listed_device("h100"),
        rank_count=2,
        ranks_per_host=2,
        local_rank_count=2,
        host_memory_bytes=512 << 30,
    )
    frozen = settings_resolution.plan_native_layout(
        settings,
        CONFIG,
        facts,
        lambda plan: plan(),
        flops=1e18,
        is_training=True,
        saved_settings=None,
        select_expert_kernel=lambda _: "pytorch",
    )
    assert requested.given().items() <= settings.given().items() <= frozen.given().items()
    assert (frozen.parallel.ranks, frozen.train.precision) == (2, "bf16")
    assert (frozen.cluster.device, frozen.cluster.host_memory_gib) == ("h100", 512)
