"""The `report` command."""

import argparse
from typing import Any

from shardwright.api.reporting import report
from shardwright.cli.command import EXIT_SUCCESS, add_command_parser


def add_commands(subparsers: Any) -> None:
    parser = add_command_parser(
        subparsers, "report", "Write an HTML report on one or more runs, finished or not."
    )
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR", help="several runs are overlaid")
    parser.add_argument(
        "--out", metavar="FILE", help="[report.html, in the run directory if there is one run]"
    )
    parser.set_defaults(handler=_run_report)


def _run_report(args: argparse.Namespace) -> int:
    print(f"Saved {report(*args.run_dirs, out=args.out)}")
    return EXIT_SUCCESS
