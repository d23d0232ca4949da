"""The role of this process in a Slurm job step, from Slurm's environment variables."""

import os
import re

from shardwright.errors import InputError
from shardwright.launch.endpoint import has_external_launcher


def apply_slurm_environment() -> dict[str, object]:
    """Return default settings if this process is the only task on its node, and so a host.

    A task that shares its node with others is one rank. For it, this sets `torchrun`'s
    environment variables and returns no settings.
    """
    env = os.environ
    # Only the step's variables count: a batch script and a salloc shell have SLURM_NTASKS too.
    task_count = int(env.get("SLURM_STEP_NUM_TASKS", "1"))
    is_interactive = "SLURM_PTY_PORT" in env  # in `srun --pty bash`, no other task runs the command
    # A user's wrapper script may have set RANK and WORLD_SIZE, but not the local variables.
    has_wrapper = (
        has_external_launcher()
        and env["WORLD_SIZE"] == str(task_count)
        and "LOCAL_WORLD_SIZE" not in env
    )
    if task_count == 1 or is_interactive or (has_external_launcher() and not has_wrapper):
        return {}

    node_count = int(env["SLURM_STEP_NUM_NODES"])
    first_node = _parse_first_node(env["SLURM_STEP_NODELIST"])
    # It is below the ephemeral ports, and differs between jobs and steps that may share a node.
    port = 20000 + (int(env["SLURM_JOB_ID"]) + 997 * int(env["SLURM_STEP_ID"])) % 10000
    if task_count == node_count and not has_wrapper:
        return {"cluster.hosts": node_count, "cluster.address": f"{first_node}:{port}"}

    tasks_per_node = task_count // node_count
    _check_task_distribution(tasks_per_node)
    # With SLURM_PROCID, a cyclic distribution would spread the ranks of tp and cp over the nodes.
    node_index, local_rank = int(env["SLURM_NODEID"]), int(env["SLURM_LOCALID"])
    rank_variables = {
        "RANK": node_index * tasks_per_node + local_rank,
        "WORLD_SIZE": task_count,
        "GROUP_RANK": node_index,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": tasks_per_node,
    }
    for name, value in rank_variables.items():
        if not (has_wrapper and name in env):
            env[name] = str(value)
    env.setdefault("MASTER_ADDR", first_node)
    env.setdefault("MASTER_PORT", str(port))
    if "SLURM_CPUS_PER_TASK" in env:  # Slurm has already divided the cores among the tasks
        env.setdefault("OMP_NUM_THREADS", env["SLURM_CPUS_PER_TASK"])
    return {}


def _check_task_distribution(tasks_per_node: int) -> None:
    """Raise InputError unless each node has `tasks_per_node` tasks, which see all of its GPUs."""
    task_counts = os.environ["SLURM_STEP_TASKS_PER_NODE"]  # such as "4(x2),3"
    if {int(count.partition("(")[0]) for count in task_counts.split(",")} != {tasks_per_node}:
        raise InputError(
            f"the nodes have {task_counts} tasks; give srun --ntasks-per-node to make them equal"
        )
    visible_gpu_count = len(os.getenv("CUDA_VISIBLE_DEVICES", "").split(","))
    if visible_gpu_count < tasks_per_node <= int(os.getenv("SLURM_GPUS_ON_NODE", "0")):
        raise InputError(
            "each task sees only its own GPU, and NCCL needs to see all GPUs of the node; "
            "give srun --gpus-per-node in place of --gpus-per-task, or --gpu-bind=none"
        )


def _parse_first_node(node_list: str) -> str:
    """Return the first host name of a list such as `rack[1-2]-gpu[07,09-12],spare`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]
