"""The `train`, `eval` and `verify` commands."""

import argparse
import dataclasses
import json
import re
from typing import Any

from shardwright.api import commands
from shardwright.cli.command import (
    EXIT_FAILURE,
    EXIT_INTERRUPTED,
    EXIT_SUCCESS,
    add_command_parser,
    print_on_rank_zero,
)
from shardwright.cli.flags import SETTINGS_USAGE, add_settings_arguments, get_settings_overrides
from shardwright.job.results import VerifyResult


def add_commands(subparsers: Any) -> None:
    parser = add_command_parser(
        subparsers, "train", "Train a model; the same command resumes.", SETTINGS_USAGE
    )
    add_settings_arguments(parser)
    parser.set_defaults(handler=_run_train)

    parser = add_command_parser(
        subparsers, "eval", "Measure the loss on data.valid.", f"{SETTINGS_USAGE} [--json]"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_settings_arguments(parser)
    parser.set_defaults(handler=_run_eval)

    parser = add_command_parser(
        subparsers, "verify", "Check the layout against one process.", SETTINGS_USAGE
    )
    add_settings_arguments(parser)
    parser.set_defaults(handler=_run_verify)


def _run_train(args: argparse.Namespace) -> int:
    result = commands.train(args.file, **get_settings_overrides(args))
    return EXIT_INTERRUPTED if result.interrupted else EXIT_SUCCESS


def _run_eval(args: argparse.Namespace) -> int:
    result = commands.evaluate(args.file, **get_settings_overrides(args))
    if args.json:
        print_on_rank_zero(json.dumps(dataclasses.asdict(result)))
    else:
        print_on_rank_zero(
            f"loss {result.loss:.4f}  perplexity {result.perplexity:.2f}  tokens {result.tokens}"
        )
    return EXIT_SUCCESS


def _run_verify(args: argparse.Namespace) -> int:
    result = commands.verify(args.file, **get_settings_overrides(args))
    print_on_rank_zero(_format_verify_result(result))
    return EXIT_SUCCESS if result.equal else EXIT_FAILURE


def _format_verify_result(result: VerifyResult) -> str:
    """Of the parameters whose names differ only in indices, list the one that differs most."""
    worst_names: dict[str, str] = {}
    for name in sorted(result.gradients, key=result.gradients.__getitem__, reverse=True):
        worst_names.setdefault(re.sub(r"\d+", "", name), name)
    differences = {
        "weights": result.weights,
        "loss": result.loss,
        "gradient norm": result.grad_norm,
        **{f"gradient of {name}": result.gradients[name] for name in worst_names.values()},
    }
    lines = ["Worst relative difference:"]
    for label, difference in differences.items():
        marker = "!" if difference > result.tolerance else " "
        lines.append(f"  {difference:7.1e} {marker} {label}")
    verdict = "EQUAL to" if result.equal else "DIFFERENT from"
    lines.append(f"{verdict} one process (limit {result.tolerance:.0e})")
    return "\n".join(lines)
