"""The `export` command."""

import argparse
from typing import Any

from shardwright.api.commands import EXPORT_DTYPES, export
from shardwright.cli.command import EXIT_SUCCESS, add_command_parser


def add_commands(subparsers: Any) -> None:
    parser = add_command_parser(
        subparsers, "export", "Write a checkpoint as a Hugging Face model directory."
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run directory, or one checkpoint")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new or empty directory")
    parser.add_argument("--step", type=int, metavar="N", help="the checkpoint's step [the latest]")
    parser.add_argument(
        "--dtype", choices=EXPORT_DTYPES, default=EXPORT_DTYPES[0], help="[%(default)s]"
    )
    parser.add_argument("--adapter", action="store_true", help="only the LoRA adapter, for PEFT")
    parser.set_defaults(handler=_run_export)


def _run_export(args: argparse.Namespace) -> int:
    export(args.run_dir, args.out_dir, args.step, args.dtype, args.adapter)
    return EXIT_SUCCESS
