"""The `plan` and `probe` commands."""

import argparse
import dataclasses
import json
import sys
import textwrap
from typing import Any

from shardwright.api import planning, probing, reporting
from shardwright.cli.command import EXIT_SUCCESS, add_command_parser
from shardwright.cli.flags import SETTINGS_USAGE, add_settings_arguments, get_settings_overrides
from shardwright.launch.endpoint import get_process_rank
from shardwright.plan.report import Plan, format_memory, format_memory_breakdown

_DEFAULT_HTML_PATH = "plan.html"


def add_commands(subparsers: Any) -> None:
    usage = f"{SETTINGS_USAGE} [--json] [--html [FILE]] [--rehearse]"
    parser = add_command_parser(subparsers, "plan", "Rank the layouts for a cluster.", usage)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--rehearse", action="store_true", help="run a step of the best layout on fake tensors"
    )
    parser.add_argument(
        "--html",
        nargs="?",
        const=_DEFAULT_HTML_PATH,
        metavar="FILE",
        help=f"also write charts of time and memory [{_DEFAULT_HTML_PATH}]",
    )
    add_settings_arguments(parser)
    parser.set_defaults(handler=_run_plan)

    usage = f"{SETTINGS_USAGE} [--out FILE]"
    parser = add_command_parser(subparsers, "probe", "Measure the ranks and their links.", usage)
    parser.add_argument("--out", default="cluster.json", metavar="FILE", help="[%(default)s]")
    add_settings_arguments(parser)
    parser.set_defaults(handler=_run_probe)


def _run_plan(args: argparse.Namespace) -> int:
    if not args.file and (args.html or "").endswith(".toml"):  # as in `plan --html RUN.toml`
        args.file = args.html
        args.html = _DEFAULT_HTML_PATH
    plan = planning.make_plan(args.file, rehearse=args.rehearse, **get_settings_overrides(args))
    print(json.dumps(dataclasses.asdict(plan)) if args.json else _format_plan(plan))
    if args.html:
        print(f"Saved {reporting.write_plan_page(plan, args.html)}", file=sys.stderr)
    return EXIT_SUCCESS


def _run_probe(args: argparse.Namespace) -> int:
    result = probing.probe(args.out, args.file, **get_settings_overrides(args))
    if get_process_rank() == 0:
        print(result.rates.summary())
        print("\n".join(result.problems or ["No rank or link is slower than its peers."]))
        print(f"Saved {args.out}; give plan and train --cluster.file {args.out}")
    return EXIT_SUCCESS


def _format_plan(plan: Plan) -> str:
    lines = [plan.summary, "", f"{'step':>10} {'MFU':>6} {'memory':>11}  layout"]
    for layout in plan.layouts:
        step_seconds = float(f"{layout.step_seconds:.4g}")  # four significant digits
        memory = format_memory(layout.peak_memory_bytes)
        lines.append(f"{step_seconds:>8g} s {layout.mfu:>6.1%} {memory:>11}  {layout.name}")
    best_layout = plan.layouts[0]
    time_fractions = [
        f"{name} {seconds / best_layout.step_seconds:.1%}"
        for name, seconds in best_layout.seconds.items()
    ]
    details = {
        "Why": plan.why,
        "Time": ", ".join(time_fractions),
        "Memory": format_memory_breakdown(best_layout.memory_bytes),
        "Run": best_layout.run,
    }
    lines.append("")
    for label, text in details.items():
        lines.append(
            textwrap.fill(text, 100, initial_indent=f"{label:<8}", subsequent_indent=" " * 8)
        )
    if best_layout.fits:
        lines += ["", "To run the first, add:", best_layout.flags]
    return "\n".join(lines)
