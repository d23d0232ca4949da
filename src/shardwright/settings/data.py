"""The settings that describe the training and validation data."""

import json
import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue

from shardwright.errors import InputError
from shardwright.settings.fields import (
    NonEmptyString,
    SettingsSection,
    StringList,
    define_optional_setting,
    define_setting,
)

_WEIGHT_PATTERN = r" *(\d{1,18}\.?\d*|\.\d+)(e-?\d\d?)? *"
_REWEIGHT_PATTERN = rf"\d{{1,10}}:{_WEIGHT_PATTERN}(,{_WEIGHT_PATTERN})*"


def _split_on_commas(value: object) -> object:
    """Accept weights that are separated by commas, as they are in `data.reweight`."""
    items = value if isinstance(value, list | tuple) else [value]
    weights: list[object] = []
    for item in items:
        weights.extend(item.split(",") if isinstance(item, str) else [item])
    return weights


Weights = Annotated[list[Annotated[float, Field(ge=0)]], BeforeValidator(_split_on_commas)]


def _parse_json_table(value: object) -> object:
    """Decode a table that the command line gives as JSON text, and check that TOML can store it."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError('expected a JSON object, such as {"enable_thinking": false}') from None
    if _contains_null(value):
        raise ValueError("settings.toml cannot store null; omit that key")
    return value


def _contains_null(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return any(map(_contains_null, value)) if isinstance(value, list) else value is None


JsonTable = Annotated[dict[str, JsonValue], BeforeValidator(_parse_json_table)]


class DataSettings(SettingsSection):
    """The datasets, how their records are tokenized, and how they are mixed."""

    train: StringList = define_optional_setting(
        [], "The training data: files, directories, globs, URLs or hf:DATASET.", "required"
    )
    weights: Weights = define_optional_setting(
        [], "The mixture weights, one for each entry of data.train.", "proportional to size"
    )
    reweight: StringList = define_optional_setting(
        [], "Mixture weights that apply from a later step, each as STEP:W1,W2,...", "none"
    )
    skip: StringList = define_optional_setting(
        [], "Ranges of steps whose samples are skipped, each as FIRST-LAST.", "none"
    )
    valid: StringList = define_optional_setting(
        [], "The validation data, in the same forms as data.train.", "none"
    )
    valid_share: float = define_optional_setting(
        0.0,
        "The fraction of data.train's documents that is held out for validation.",
        "none",
        ge=0,
        le=0.5,
    )
    tokenizer: NonEmptyString = define_optional_setting(
        "", "The tokenizer: a hub name, a directory, or bytes.", "the model's"
    )
    add_tokens: StringList = define_optional_setting(
        [], "Special tokens to add to the vocabulary.", "none"
    )
    chat_template: NonEmptyString = define_optional_setting(
        "", "The chat template: a Jinja file, a model to take it from, or none.", "the tokenizer's"
    )
    chat_template_kwargs: JsonTable = define_optional_setting(
        {},
        "Variables for the chat template, as a table or JSON. A record's variables override them.",
        "none",
    )
    field: NonEmptyString = define_setting(
        "text", "The field or column that holds a record's text."
    )
    prompt_field: StringList = define_optional_setting(
        [], "The fields that hold the prompt of a prompt-completion record.", "prompt"
    )
    completion_field: NonEmptyString = define_optional_setting(
        "", "The field that holds the completion of a prompt-completion record.", "completion"
    )
    ignore_fields: StringList = define_optional_setting([], "Record fields to ignore.", "none")
    separator: NonEmptyString = define_optional_setting(
        "", "The string that separates documents in a text file.", "none", max_length=999
    )
    raw_dtype: Literal["none", "uint16", "uint32"] = define_setting(
        "none", "The data type of the token ids in files that have no header or index."
    )
    bad_records: Literal["stop", "skip"] = define_setting(
        "stop", "Whether an invalid record stops the command or is skipped."
    )
    too_long: Literal["stop", "drop", "cut"] = define_setting(
        "stop", "What happens to a conversation longer than data.seq_len; cut truncates it."
    )
    seq_len: int = define_optional_setting(
        0,
        "The sequence length, in tokens.",
        "2048, or the model's context length if shorter",
        ge=2,
        le=2**24,
    )
    cache: NonEmptyString = define_optional_setting(
        "", "The cache directory for tokenized data.", "~/.cache/shardwright"
    )

    def parse_weights_by_step(self) -> dict[int, list[float]]:
        """Return the mixture weights, keyed by the first step at which they apply."""
        if not self.weights:
            if self.reweight:
                raise InputError("data.reweight needs data.weights, the weights to start with")
            return {}
        weights_by_step = {1: self._validate_weights("data.weights", self.weights)}
        for entry in self.reweight:
            if not re.fullmatch(_REWEIGHT_PATTERN, entry):
                raise InputError(f"data.reweight: {entry!r} is not STEP:WEIGHTS, such as 900:1,3")
            step_text, weights_text = entry.split(":")
            previous_step = max(weights_by_step)
            if int(step_text) <= previous_step:
                raise InputError(f"data.reweight: {entry} must be for a step after {previous_step}")
            weights = [float(weight) for weight in weights_text.split(",")]
            weights_by_step[int(step_text)] = self._validate_weights("data.reweight", weights)
        return weights_by_step

    def _validate_weights(self, key: str, weights: list[float]) -> list[float]:
        if len(weights) != len(self.train) or not any(weights):
            raise InputError(
                f"{key} = {weights} needs a weight for each of the {len(self.train)} entries of "
                "data.train, and one above 0. Quote a glob to keep it one entry."
            )
        return weights

    def parse_skipped_steps(self) -> dict[int, int]:
        """Return the last step of each range in `skip`, keyed by its first step."""
        ranges: dict[int, int] = {}
        for entry in self.skip:
            match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?", entry)
            first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
            if not 0 < first <= last or first in ranges:
                raise InputError(
                    f"data.skip: {entry!r} is not a range of steps with a unique first step, "
                    "such as 1200-1250"
                )
            ranges[first] = last
        return ranges

    def check_sample_order(self) -> None:
        """Raise InputError if `weights`, `reweight` or `skip` is malformed."""
        self.parse_weights_by_step()
        self.parse_skipped_steps()
