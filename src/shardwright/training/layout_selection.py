"""Running the planning step of `job.settings_resolution` on the ranks of a job."""

from shardwright.checkpoint.manifest import Manifest
from shardwright.job import settings_resolution
from shardwright.job.layout_planning import HardwareFacts
from shardwright.job.preparation import Job
from shardwright.layout.hardware import get_host_memory_bytes, get_local_world_size
from shardwright.model.native.expert_kernel import select_expert_kernel
from shardwright.parallel.world import World
from shardwright.settings.schema import Settings


def select_layout(
    world: World, job: Job, flops: float, resumed: Manifest | None = None
) -> Settings:
    """Return the final settings of a native model's job, which has `flops` of work in total.

    `resumed` is the manifest of the checkpoint that the job resumes. This is a collective call.
    """
    return settings_resolution.plan_native_layout(
        job.settings,
        job.model.config,
        _collect_hardware_facts(world),
        world.run_on_rank_zero,
        flops=flops,
        is_training=job.is_training,
        saved_settings=resumed.settings if resumed else None,
        select_expert_kernel=lambda s: select_expert_kernel(job.model.config, s, world.device),
    )


def select_module_layout(
    world: World, job: Job, trained_parameter_count: int, parameter_count: int
) -> Settings:
    """Return the final settings of a job on any other module. This is a collective call."""
    return settings_resolution.plan_module_layout(
        job.settings,
        job.model.config,
        _collect_hardware_facts(world),
        world.run_on_rank_zero,
        trained_parameter_count=trained_parameter_count,
        parameter_count=parameter_count,
    )


def _collect_hardware_facts(world: World) -> HardwareFacts:
    return HardwareFacts(
        hardware=world.hardware,
        rank_count=world.size,
        ranks_per_host=world.ranks_per_host,
        local_rank_count=get_local_world_size(),
        host_memory_bytes=get_host_memory_bytes(),
    )
