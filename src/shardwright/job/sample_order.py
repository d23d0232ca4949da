"""The order in which a run reads the samples of its data sources."""

import logging

from shardwright.checkpoint.manifest import Identity, Progress
from shardwright.data.mixing import MixedStream
from shardwright.data.packing import ORDER_VERSION, SampleStream
from shardwright.data.source import DataSource, join_streams
from shardwright.settings.batch_schedule import BatchSchedule
from shardwright.settings.schema import Settings

log = logging.getLogger(__name__)


def plan_sample_order(
    settings: Settings, identity: Identity, previous_identity: Identity | None, progress: Progress
) -> None:
    """Convert the steps of `data.reweight` and `data.skip` to sample positions in `identity`.

    The run has reached `progress` in the order of `previous_identity`, and the order of the
    samples before that point does not change.
    """
    schedule = BatchSchedule(settings)
    weights_by_step = settings.data.parse_weights_by_step()
    skipped_steps = settings.data.parse_skipped_steps()
    start_position = progress.samples - schedule.count_samples(progress.step)

    def get_first_position(step: int) -> int:
        return start_position + schedule.count_samples(step - 1)

    identity.order = previous_identity.order if previous_identity else ORDER_VERSION
    if previous_identity:
        identity.shares = _select_before(previous_identity.shares, progress.samples)
        identity.skips = _select_before(previous_identity.skips, progress.samples)
    for step, weights in weights_by_step.items():
        current_weights = identity.shares[max(identity.shares)] if identity.shares else None
        if step > progress.step and weights != current_weights and len(weights) > 1:
            identity.shares[get_first_position(step)] = weights
    for first_step, last_step in skipped_steps.items():
        if first_step > progress.step:
            position = get_first_position(first_step)
            identity.skips[position] = get_first_position(last_step + 1) - position
    for key, steps in (("data.reweight", weights_by_step), ("data.skip", skipped_steps)):
        if max(steps, default=0) > settings.train.steps:
            log.warning(f"{key} names step {max(steps)}, which is after the run's last.")


def _select_before[T](by_position: dict[int, T], end_position: int) -> dict[int, T]:
    return {position: value for position, value in by_position.items() if position < end_position}


def create_sequential_stream(sources: list[DataSource], seq_len: int) -> SampleStream:
    """Return a stream that has every sequence once in an epoch, regardless of mixture weights."""
    return join_streams([source.create_stream(seq_len, None) for source in sources])


def create_training_stream(
    sources: list[DataSource], settings: Settings, identity: Identity, progress: Progress
) -> SampleStream:
    """Return the shuffled mixture, and log how much of each source the whole run reads."""
    schedule = BatchSchedule(settings)
    streams = [
        source.create_stream(settings.data.seq_len, settings.run.seed, identity.order)
        for source in sources
    ]
    mixture = MixedStream(streams, identity.shares, identity.skips)
    start_position = progress.samples - schedule.count_samples(progress.step)
    end_position = start_position + schedule.count_samples(settings.train.steps)
    start_counts = mixture.count_consumed(start_position)
    end_counts = mixture.count_consumed(end_position)
    sample_counts = [end - start for start, end in zip(start_counts, end_counts, strict=True)]
    is_mixed = len(streams) > 1
    for source, stream, sample_count in zip(sources, streams, sample_counts, strict=True):
        fraction = f"{sample_count / sum(sample_counts):.1%} of the run, " if is_mixed else ""
        epochs = sample_count / stream.samples_per_epoch
        unit = "epoch" if epochs == 1 else "epochs"
        log.info(f"{source.name}: {fraction}{epochs:,.3g} {unit}")
    return mixture if is_mixed or identity.skips else streams[0]
