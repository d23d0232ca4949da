"""The summary of the model, the hardware and the settings that is logged when a job starts."""

import collections
import logging
import math
import textwrap

from shardwright.layout.rules import compute_dp_degree, compute_micro_batch_shape
from shardwright.model.spec import Capability
from shardwright.observe import console
from shardwright.settings.rules import find_unused_keys
from shardwright.settings.schema import Settings, nest_keys
from shardwright.training.engine import TrainingEngine

log = logging.getLogger(__name__)


def get_throughput_unit(settings: Settings) -> str:
    return "tokens" if settings.data.seq_len else "samples"


def log_summary(
    engine: TrainingEngine,
    settings: Settings,
    weights_origin: str,
    completed_steps: int,
    peak_flops_text: str,
) -> None:
    world, model = engine.world, engine.model
    has_cost_model = model.has_capability(Capability.COST_MODEL)
    sizes = {name: math.prod(shape) for name, shape in model.parameter_shapes.items()}
    parameter_count = console.format_count(sum(sizes.values()))
    log.info(f"{settings.model.source}: {parameter_count} parameters, {weights_origin}")
    if not has_cost_model:
        _log_external_module(engine, settings)
    clauses = [f"{console.format_plural(world.size, 'rank')} on {world.hardware.name}"]
    if has_cost_model:
        clauses.append(f"MFU is relative to {peak_flops_text}")
    step_size = settings.train.global_batch * (settings.data.seq_len or 1)
    clauses.append(f"{step_size:,} {get_throughput_unit(settings)} a step")
    log.info("; ".join(clauses))
    if frozen_names := set(model.frozen_names):
        trained_count = sum(size for name, size in sizes.items() if name not in frozen_names)
        log.info(f"{console.format_count(trained_count)} parameters train; the others are frozen.")
    for name in ("offload", "offload_activations"):
        if getattr(settings.train, name) == "cpu" and world.device.type == "cpu":
            log.info(f"train.{name} = cpu has no effect: CPU ranks use only host memory.")
    _log_settings(settings)
    if has_cost_model and settings.parallel.pp > 1:
        _log_pipeline(engine)
    if completed_steps:
        log.info(f"Resuming after step {completed_steps}.")
    if settings.train.compile == "on":
        log.info("The first step includes compiling.")


def _log_external_module(engine: TrainingEngine, settings: Settings) -> None:
    block_counts = collections.Counter(
        type(block).__name__.removeprefix("FSDP") for block in engine.model.blocks
    )
    blocks = ", ".join(f"{count} x {name}" for name, count in block_counts.items()) or "none"
    module = "transformers' own module" if settings.data.train else "a custom module"
    log.info(f"It runs as {module}, with data parallelism alone. Its blocks: {blocks}.")


def _log_settings(settings: Settings) -> None:
    unused_keys = find_unused_keys(settings)
    used_values = {
        key: value for key, value in settings.in_force().items() if key not in unused_keys
    }
    for section, values in nest_keys(used_values).items():
        log.info(
            textwrap.fill(
                " ".join(f"{name}={_format_value(value)}" for name, value in values.items()),
                width=100,
                initial_indent=f"  {section:<11}",
                subsequent_indent=" " * 13,
                break_long_words=False,
                break_on_hyphens=False,
            )
        )


def _log_pipeline(engine: TrainingEngine) -> None:
    settings = engine.settings
    batch_count, row_count = compute_micro_batch_shape(settings)
    stages = []
    for stage in engine.model.description.stages:
        prefix = "embedding+" if stage.is_first else ""
        suffix = "+head" if stage.is_last else ""
        stages.append(f"{prefix}{len(stage.layers)}{suffix}")
    log.info(f"Layers by stage: {', '.join(stages)}; {batch_count} micro-batches of {row_count}.")
    rows_over_ranks = compute_dp_degree(settings.parallel) * row_count
    padding_count = batch_count - math.ceil(settings.train.global_batch / rows_over_ranks)
    if padding_count > 0:
        log.info(f"{padding_count} of them are padding for the schedule; raise train.global_batch.")
    if settings.parallel.zero >= 2:
        log.info("A pipeline reduces gradients once a step, so they take ZeRO-1's memory.")


def _format_value(value: object) -> str:
    if isinstance(value, list):
        suffix = f",({len(value) - 2} more)" if len(value) > 2 else ""
        return ",".join(map(str, value[:2])) + suffix
    return repr(value) if isinstance(value, str) and not value.isprintable() else str(value)
