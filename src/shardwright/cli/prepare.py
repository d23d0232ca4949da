"""The `prepare` command."""

import argparse
import sys
from typing import Any

from shardwright.api.preparation import DEFAULT_VOCAB_SIZE, prepare
from shardwright.cli.command import EXIT_SUCCESS, add_command_parser
from shardwright.cli.flags import SETTINGS_USAGE, add_settings_arguments, get_settings_overrides


def add_commands(subparsers: Any) -> None:
    usage = f"{SETTINGS_USAGE} [--show [N]] [--train-tokenizer DIR [--vocab-size N]]"
    parser = add_command_parser(subparsers, "prepare", "Tokenize the data before training.", usage)
    parser.add_argument(
        "--show", type=int, nargs="?", const=0, metavar="N", help="print sample N and its targets"
    )
    parser.add_argument(
        "--train-tokenizer", metavar="DIR", help="first train a BPE tokenizer, and save it in DIR"
    )
    parser.add_argument(
        "--vocab-size",
        type=int,
        metavar="N",
        help=f"the vocabulary size of that tokenizer [{DEFAULT_VOCAB_SIZE}]",
    )
    add_settings_arguments(parser)
    parser.set_defaults(handler=_run_prepare)


def _run_prepare(args: argparse.Namespace) -> int:
    result = prepare(
        args.file,
        show=args.show,
        train_tokenizer=args.train_tokenizer,
        vocab_size=args.vocab_size,
        **get_settings_overrides(args),
    )
    if result.sample is not None:
        text = f"Sample {args.show}, with its targets between ⟦ and ⟧:\n{result.sample}"
        encoding = sys.stdout.encoding or "utf-8"  # it may not be able to encode every character
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    return EXIT_SUCCESS
