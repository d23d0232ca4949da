"""`probe`: measuring the devices and the network for the planner."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwright.errors import InputError
from shardwright.launch import launcher
from shardwright.launch.endpoint import is_leader
from shardwright.plan.measurements import ClusterMeasurements, ProbeResult
from shardwright.settings.load import SettingsSource


def probe(
    out: str | os.PathLike[str] = "cluster.json",
    settings: SettingsSource = None,
    /,
    **sections: Mapping[str, Any],
) -> ProbeResult:
    """Measure the compute throughput of the ranks and the bandwidth between them.

    Args:
        out: The file that the measurements are written to, for use as `cluster.file`. If it
            exists, it must be a cluster file.
        settings: The path of a TOML file, a `Settings`, or a mapping, as for `train`. The
            settings select the ranks and the hosts.
        **sections: Settings by section, which override `settings`.

    Returns:
        The measurements as `rates`, and a message for each slow rank or link as `problems`.

    Raises:
        InputError: If the settings are invalid, or `out` cannot be written.
        RunError: If the job failed after it started.
    """
    from shardwright.launch.worker import ProbeJob

    requested = launcher.read_settings(settings, sections)
    output_path = Path(out)
    _check_output_path(output_path)
    with launcher.log_on_rank_zero("stderr"), launcher.translate_os_errors():
        with launcher.open_rendezvous_endpoint(requested) as endpoint:
            result = launcher.run_job("probe", requested, lambda: ProbeJob(requested), endpoint)
        if is_leader(endpoint):
            result.rates.write(output_path)
    return result


def _check_output_path(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: it must be a file in a directory that exists")
    if path.exists():
        try:
            ClusterMeasurements.read(str(path))
        except InputError:
            raise InputError(f"{path} exists and is not a cluster file; name another") from None
