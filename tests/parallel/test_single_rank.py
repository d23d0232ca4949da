"""A shard group of one rank."""

from unittest import mock

from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from tests.support import harness, oracle


def train_and_count_reductions(world, settings):
    original = _fsdp_param_group.foreach_reduce
    with mock.patch.object(_fsdp_param_group, "foreach_reduce", side_effect=original) as reduce:
        return harness.run_training(world, settings) | {"reduction_count": reduce.call_count}


def test_gradients_are_not_copied_and_equal_one_process(inputs, tmp_path):
    common = {**inputs, **harness.PLAIN_SGD, "train.micro_batch": 3}
    settings = {
        stage: common | {"parallel.zero": stage, "run.dir": str(tmp_path / str(stage))}
        for stage in (1, 3)
    }
    results = harness.run_on_ranks(
        1, {stage: (train_and_count_reductions, case) for stage, case in settings.items()}
    )
    assert results[1][0]["reduction_count"] == 0
    for stage in settings:  # ZeRO-3 adds the later micro-batches to the first one's gradient
        oracle.assert_equal(settings[stage], results[stage])
