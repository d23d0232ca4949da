"""Finding the checkpoint that a job resumes, branches from or evaluates."""

from dataclasses import dataclass
from pathlib import Path

from shardwright.checkpoint.manifest import Manifest
from shardwright.checkpoint.run_directory import RunDirectory, find_checkpoints
from shardwright.checkpoint.storage import find_newest_readable
from shardwright.errors import InputError
from shardwright.settings.schema import Settings


@dataclass(frozen=True)
class StartingPoint:
    """The checkpoints that a job can start from. A new run has none."""

    checkpoints: list[Path]  # newest first
    manifest: Manifest | None  # of the first checkpoint
    is_resumed: bool  # whether the checkpoints belong to the job's own run


def find_training_start(requested: Settings, allow_resume: bool) -> StartingPoint:
    """Return the checkpoints in `run.dir` if `allow_resume`, else those of `run.from`."""
    if allow_resume:
        checkpoints = RunDirectory.from_settings(requested).checkpoints.list_directories()
        if checkpoints:
            return _read_starting_point(checkpoints, is_resumed=True)
    checkpoints = find_checkpoints("run.from", requested.run.from_) if requested.run.from_ else []
    return _read_starting_point(checkpoints, is_resumed=False)


def find_evaluation_start(requested: Settings) -> StartingPoint:
    """Return the checkpoints of `run.dir`, or none if it is unset."""
    checkpoints = []
    if requested.run.dir:
        checkpoints = find_checkpoints("run.dir", requested.checkpoint.url or requested.run.dir)
    if requested.run.from_ and not checkpoints:
        raise InputError("eval does not read run.from; give the checkpoint as run.dir")
    return _read_starting_point(checkpoints, is_resumed=False)


def _read_starting_point(checkpoints: list[Path], is_resumed: bool) -> StartingPoint:
    if not checkpoints:
        return StartingPoint([], None, is_resumed)
    readable_checkpoints, manifest = find_newest_readable(checkpoints)
    return StartingPoint(readable_checkpoints, manifest, is_resumed)
