"""The check that all hosts of a job have the same code, settings and data."""

import importlib.metadata
import socket

from shardwright import files
from shardwright.data.errors import redact_urls
from shardwright.errors import InputError
from shardwright.job.preparation import Job
from shardwright.job.resume import CONTENT_COMPARED_KEYS
from shardwright.settings.schema import Settings

# These hold paths, which may differ between hosts.
_HOST_SPECIFIC_KEYS = (
    *CONTENT_COMPARED_KEYS,
    "data.valid",
    "data.cache",
    "train.offload_dir",
    "cluster.file",
)


def fingerprint_settings(settings: Settings) -> dict[str, str]:
    """Return this host's name, and the versions and settings that all hosts must share.

    URLs are redacted, because the result is written to the job's store and to error messages.
    """
    fingerprint = {
        "host": socket.gethostname(),
        "Shardwright's code": files.compute_source_hash()[:12],
        "torch's version": importlib.metadata.version("torch"),
    }
    for key, value in settings.in_force().items():
        if key not in _HOST_SPECIFIC_KEYS:
            fingerprint[key] = redact_urls(str(value))
    return fingerprint


def fingerprint_job(job: Job) -> dict[str, str]:
    """Return `fingerprint_settings`, with the hashes of the job's model and data."""
    fingerprint = {
        "the model's config": files.compute_digest(repr(job.model.config))[:12],
        "the hash of model.source's weights": job.identity.weights[:12],
        "the tokenizer's hash": job.identity.tokenizer[:12],
        "the hash of data.train": job.identity.data[:12],
    }
    for split, samples in job.samples.items():
        fingerprint[f"data.{split}'s sequences"] = str(samples.samples_per_epoch)
    return fingerprint | fingerprint_settings(job.settings)


def describe_host_difference(local: dict[str, str], first: dict[str, str]) -> str | None:
    """Describe the first difference between this host's fingerprint and the first host's."""
    for name in first | local:
        local_value = local.get(name) or "unset"
        first_value = first.get(name) or "unset"
        if name != "host" and local_value != first_value:
            return (
                f"{name}: {local_value} on {local['host']}, and {first_value} on the first, "
                f"{first['host']}"
            )
    return None


def raise_on_difference(difference: str | None) -> None:
    if difference:
        raise InputError(f"the hosts differ in {difference}")
