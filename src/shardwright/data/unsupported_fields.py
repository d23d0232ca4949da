"""Record fields that affect training in other trainers, and that no objective here reads."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwright.data.cells import decode_cell, is_empty, parse_flag
from shardwright.data.chat.messages import MEDIA_FIELDS, REASONING_FIELDS, extract_text
from shardwright.data.errors import BadRecordError

# For each field name: a description of its content, and a predicate that is true for the values
# that would affect training.
FieldRules = Mapping[str, tuple[str, Callable[[Any], bool]]]

_NEGATIVE_LABELS = ("no", "bad", "negative", "rejected", "undesirable", "incorrect", "wrong")


def _has_value(value: Any) -> bool:
    return not is_empty(value)


def _has_content(value: Any) -> bool:
    """Exclude a flag such as `"reasoning": "on"`, which only describes the record."""
    return parse_flag(value) is None and value not in ("on", "off", "low", "medium", "high")


def _is_not_one(value: Any) -> bool:
    value = decode_cell(value)
    values = value if isinstance(value, list) else [value]
    return any(isinstance(item, int | float) and item != 1 for item in values)


def _is_negative_label(value: Any) -> bool:
    """A label that names a category, such as "math", is metadata."""
    return (
        parse_flag(value) is False
        or _is_not_one(value)
        or str(value).strip().lower() in _NEGATIVE_LABELS
    )


def _has_several_documents(value: Any) -> bool:
    lengths = decode_cell(value)
    return isinstance(lengths, list) and len(lengths) > 1


def _restarts_positions(value: Any) -> bool:
    """Whether more than one document starts. Padding repeats one position, and starts none."""
    positions = decode_cell(value)
    return not isinstance(positions, list) or list(itertools.pairwise(positions)).count((0, 1)) > 1


def _has_nonzero_item(value: Any) -> bool:
    items = decode_cell(value)
    return isinstance(items, list) and any(items)


TARGET_MASKS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask")
_WEIGHT_FIELDS = ("weight", "weights", "sample_weight", "loss_weight", "loss_weights", "loss_scale")
_REJECTED_FIELDS = ("rejected", "rejected_response", "rejected_messages", "rejected_ids")
_PROMPT_PARTS = ("instruction", "input", "context")

_COMMON_RULES: FieldRules = {
    **dict.fromkeys((*MEDIA_FIELDS, "pixel_values"), ("media", _has_content)),
    **dict.fromkeys(_WEIGHT_FIELDS, ("a loss weight", _is_not_one)),
    **dict.fromkeys(_REJECTED_FIELDS, ("a rejected answer", _has_content)),
}
TEXT_RULES: FieldRules = {
    **_COMMON_RULES,
    **dict.fromkeys(TARGET_MASKS, ("a target mask without input_ids", _is_not_one)),
}
CHAT_RULES: FieldRules = {
    **TEXT_RULES,
    **dict.fromkeys(
        ("label", "kto_tag"), ("the label of an undesirable answer", _is_negative_label)
    ),
    "labels": ("labels without input_ids", _is_not_one),
    "advantages": ("a loss weight", _is_not_one),
    **dict.fromkeys(REASONING_FIELDS, ("reasoning outside the answer", _has_content)),
}
PAIR_RULES: FieldRules = {
    **CHAT_RULES,
    **dict.fromkeys(_PROMPT_PARTS, ("a prompt that data.prompt_field does not name", _has_value)),
}
TOKEN_RULES: FieldRules = {
    **_COMMON_RULES,
    "position_ids": ("the positions of packed documents", _restarts_positions),
    "seq_lengths": ("the lengths of packed documents", _has_several_documents),
    "token_type_ids": ("token types", _has_nonzero_item),
    "decoder_input_ids": ("a decoder's input", _has_value),
    "shift_labels": ("shifted labels", _has_value),
    "advantages": CHAT_RULES["advantages"],
}


def select_rules(rules: FieldRules, selected_fields: set[str]) -> FieldRules:
    """Omit the fields that the settings select, and `rejected` if they select its counterpart."""
    if any(name.startswith("chosen") for name in selected_fields):
        selected_fields = selected_fields | set(_REJECTED_FIELDS)
    return {name: rule for name, rule in rules.items() if name not in selected_fields}


def _is_copied(value: Any, used_values: Sequence[Any]) -> bool:
    return isinstance(value, str) and value.strip() in extract_text(list(used_values))


def check_fields(
    record: Mapping[str, Any], rules: FieldRules, used_values: Sequence[Any] = ()
) -> None:
    """Raise `BadRecordError` if ignoring a field of `record` would change what is trained.

    A prompt or reasoning is not lost if `used_values` have its text, as `Dataset.map` leaves it.
    """
    for name, value in record.items():
        if name in rules and not is_empty(value):
            description, affects_training = rules[name]
            if name in (*_PROMPT_PARTS, *REASONING_FIELDS) and _is_copied(value, used_values):
                continue
            if affects_training(value):
                raise BadRecordError(
                    f"the field {name!r} has {description}, which training would ignore; "
                    f"data.ignore_fields = {name} trains without the field"
                )
