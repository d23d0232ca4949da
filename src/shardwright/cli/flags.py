"""The command-line flags that set the keys of `Settings`."""

import argparse
import typing
from typing import Any

from shardwright.settings.fields import get_unset_description
from shardwright.settings.schema import Settings

SETTINGS_USAGE = "[RUN.toml] [--section.key VALUE ...]"


def add_settings_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the settings file, and a flag for each key. `Settings` parses and checks the values."""
    parser.add_argument(
        "file", nargs="?", metavar="RUN.toml", help="a settings file, which flags override"
    )
    groups = {section: parser.add_argument_group(section) for section in Settings.model_fields}
    for key, field in Settings.keys_and_fields():
        options: dict[str, Any] = {"dest": key}
        if typing.get_origin(field.annotation) is list:
            options |= {"nargs": "+", "action": "extend"}
        default = get_unset_description(field) or field.default
        groups[key.partition(".")[0]].add_argument(
            f"--{key.replace('_', '-')}",
            metavar=_get_metavar(key, field.annotation),
            help=f"{field.description} [{default}]".replace("%", "%%"),
            **options,
        )
        if "_" in key:  # the spelling of the settings file is accepted too
            parser.add_argument(f"--{key}", help=argparse.SUPPRESS, **options)


def _get_metavar(key: str, annotation: Any) -> str:
    origin = typing.get_origin(annotation)
    if origin is typing.Literal:
        return "|".join(typing.get_args(annotation))
    if origin is list:
        return "PATH" if key in ("data.train", "data.valid") else "VALUE"
    return {int: "N", float: "X"}.get(origin or annotation, "TEXT")


def get_settings_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that were given as flags, by their dotted keys."""
    return {key: value for key, value in vars(args).items() if "." in key and value is not None}
