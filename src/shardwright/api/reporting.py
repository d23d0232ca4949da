"""`report`: the HTML pages about runs and about a plan."""

import os
from pathlib import Path
from typing import Any

from shardwright import files
from shardwright.errors import InputError
from shardwright.launch.launcher import translate_os_errors
from shardwright.plan.report import Plan


def report(*run_dirs: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Write one HTML page that shows the metrics and events of a run, or compares several runs.

    Args:
        *run_dirs: One or more run directories.
        out: The output file, whose name must end in `.html`. The default is `report.html`, in
            the run directory for one run and in the working directory for several.

    Returns:
        The path of the page.

    Raises:
        InputError: If no directory is given, one is not a run directory, or `out` cannot be
            written.
    """
    from shardwright.observe.history import RunHistory
    from shardwright.observe.report import build_run_sections

    directories = list(dict.fromkeys(Path(path).expanduser().resolve() for path in run_dirs))
    if not directories:
        raise InputError("report needs a run directory")
    common_parent = os.path.commonpath([directory.parent for directory in directories])
    with translate_os_errors():
        runs = [
            RunHistory(directory, str(directory.relative_to(common_parent)))
            for directory in directories
        ]
        sections = build_run_sections(runs)
    default_directory = directories[0] if len(directories) == 1 else Path()
    output_path = Path(out or default_directory / "report.html")
    return _write_page(output_path, ", ".join(run.name for run in runs), sections)


def write_plan_page(plan: Plan, out: str) -> Path:
    from shardwright.observe.report import build_plan_sections

    return _write_page(Path(out), "Plan", build_plan_sections(plan))


def _write_page(path: Path, title: str, sections: dict[str, Any]) -> Path:
    from shardwright.observe.page import render_page

    if path.suffix not in (".html", ".htm"):  # A wrong path must not overwrite settings or metrics.
        raise InputError(f"cannot write {path}: a page's name must end in .html")
    try:
        files.write_atomically(path, render_page(title, sections))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return path
