"""Attaching a custom objective to a prepared job."""

from typing import Any

from shardwright.errors import InputError
from shardwright.job.loss_fingerprint import fingerprint_function
from shardwright.job.preparation import Job

OBJECTIVE_COMPONENT = "the objective"  # the fingerprint that every run with a custom objective has


def set_objective(job: Job, objective: Any) -> Job:
    """Return `job` with `objective`, a `TokenObjective`. None leaves next-token prediction."""
    if objective is None:
        return job
    if isinstance(objective, type) or not getattr(objective, "counts_before_forward", False):
        raise InputError("objective must be an instance of a subclass of TokenObjective")
    if job.model.config.is_external:
        raise InputError(
            "objective needs a native architecture, and "
            f"{job.model.config.architecture} is not one; shardwright.fit trains any module with "
            "a loss function"
        )
    if job.settings.train.cuda_graphs == "on":
        raise InputError("train.cuda_graphs = on cannot capture an objective; set it to off")
    job.objective = objective
    job.objective_fingerprints = {OBJECTIVE_COMPONENT: "custom"}
    for method in (objective.compute_loss, objective.count_terms):
        for name, digest in fingerprint_function(method).items():
            job.objective_fingerprints[f"{name} ({method.__name__})"] = digest
    return job
