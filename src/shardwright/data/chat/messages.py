"""Converting OpenAI, ShareGPT and Alpaca conversations to the messages of `transformers`."""

import numbers
import re
from typing import Any

from shardwright.data.cells import (
    decode_cell,
    decode_json,
    encode_json,
    is_empty,
    parse_flag,
    remove_null_fields,
)
from shardwright.data.errors import BadRecordError

Message = dict[str, Any]

MAX_MESSAGES = 1000  # in a conversation
TOOL_ROLES = ("tool", "ipython")
STANDARD_ROLES = ("system", "developer", "user", "assistant", *TOOL_ROLES)
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
TEXT_PART_TYPES = ("text", "input_text", "output_text")
REASONING_PART_TYPES = ("thinking", "reasoning")
MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")

_ROLE_ALIASES = {
    **{role: role for role in STANDARD_ROLES},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}
_TOOL_CALL_ROLES = ("function_call", "tool_call")
_BODY_FIELDS = {"content", "value", "tool_calls", "refusal", *_TOOL_CALL_ROLES, *REASONING_FIELDS}
# Where OpenRouter, LiteLLM and agent traces have the reasoning, as text or as a list of blocks.
_REASONING_ALIASES = ("reasoning_details", "thinking_blocks", "thought", "thoughts")
_MEDIA_PART_TYPE = re.compile(r"(input_)?(image|audio|video)(_url)?")
# Fields that say whether a message is a target, each with the value that means it is.
_TARGET_FLAGS = {
    **dict.fromkeys(("weight", "train", "training", "loss", "loss_mask", "loss_scale"), True),
    **dict.fromkeys(("mask", "masked"), False),
}
_UNSUPPORTED_FIELDS = (*MEDIA_FIELDS, "train_detail", "training_detail")
# Where null is a meaningful value in a JSON schema.
_SCHEMA_VALUE_KEYS = ("default", "const", "enum", "examples")


def is_message(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and ("role" in value or "from" in value)
        and not _BODY_FIELDS.isdisjoint(value)
    )


def parse_messages(value: Any, field_name: str) -> list[Message]:
    """Return the normalized messages in `value`, the value of the field `field_name`."""
    items = decode_cell(value)
    if not isinstance(items, list):
        raise BadRecordError(f"{field_name!r} must be a list of messages")
    if len(items) > MAX_MESSAGES:
        raise BadRecordError(f"{len(items):,} messages are over the limit of {MAX_MESSAGES:,}")
    messages = []
    items = list(map(decode_json, items))
    has_unified_fields = any(map(_has_unified_fields, items))
    for number, item in enumerate(items, 1):
        if not is_message(item):
            raise BadRecordError(
                f"{field_name!r} must be text or messages, and item {number} has neither role and "
                "content nor from and value"
            )
        if has_unified_fields and item.get("tool_calls"):
            item = remove_null_fields(item)
        try:
            messages.append(_parse_message(item))
        except BadRecordError as error:
            raise BadRecordError(f"message {number}: {error}") from None
    return messages


def parse_history(value: Any) -> list[Message]:
    """Read Alpaca's `history`, a list of [prompt, answer] pairs, or a list of messages."""
    items = decode_cell(value)
    if isinstance(items, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        items = [
            {"role": role, "content": content}
            for pair in items
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    return parse_messages(items, "history")


def parse_tools(value: Any, field_name: str) -> list[dict[str, Any]]:
    """Read tool schemas. The list, or each of its items, may be JSON text."""
    tools = _decode_items(value)
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecordError(f"{field_name!r} must be a list of JSON schemas")
    return remove_null_fields(tools, _SCHEMA_VALUE_KEYS)


def nest_function(item: dict[str, Any]) -> dict[str, Any]:
    """Convert a flat tool call or tool schema, {"name": ...}, to {"function": {"name": ...}}."""
    if "name" not in item or "function" in item:
        return item
    call_id = {"id": item["id"]} if "id" in item else {}
    function = {key: value for key, value in item.items() if key not in ("id", "type")}
    return {**call_id, "type": "function", "function": function}


def check_roles(messages: list[Message], template_source: str = "") -> None:
    """Refuse a role that is neither standard nor in the template: it may be a misnamed answer."""
    for number, message in enumerate(messages, 1):
        role = message["role"]
        if role not in STANDARD_ROLES and not any(
            f"{quote}{role}{quote}" in template_source for quote in "'\""
        ):
            raise BadRecordError(
                f"message {number} has the role {role[:40]!r}, not system, user, assistant, tool "
                "or one that the chat template names"
            )


def get_target_flag(message: Message) -> bool | None:
    """Return whether the message's own fields make it a target, or None if it has no such field."""
    flags = []
    for name in message.keys() & _TARGET_FLAGS.keys():
        flag = parse_flag(message[name])
        if flag is None:
            raise BadRecordError(f"{name!r} must be 0 or 1, not {encode_json(message[name])[:40]}")
        is_target = flag == _TARGET_FLAGS[name]
        if flag and is_target and message["role"] != "assistant":
            raise BadRecordError(f"{name!r} makes it a target, and only an assistant's can be one")
        flags.append(is_target)
    return all(flags) if flags else None


def is_answer(message: Message) -> bool:
    """Return whether `message` is an assistant message that is neither empty nor masked."""
    if message["role"] != "assistant" or get_target_flag(message) is False:
        return False
    fields = ("content", "function_calls", *REASONING_FIELDS)
    return "tool_calls" in message or any(
        extract_text(message.get(name)).strip() for name in fields
    )


def extract_text(value: Any) -> str:
    """Concatenate the strings in a JSON value, without keys and without the types of parts."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != "type"]
    if isinstance(value, list):
        return "".join(map(extract_text, value))
    return value if isinstance(value, str) else ""


def has_parts(message: Message) -> bool:
    """Return whether the content is a list of typed parts, not text or a tool's JSON result."""
    content = message.get("content")
    if not isinstance(content, list):
        return False
    return message["role"] not in TOOL_ROLES or any(map(_is_typed_part, content))


def convert_to_text(value: Any, field_name: str) -> str:
    """Return `value` as text. A number, such as an arithmetic answer, is accepted too."""
    if isinstance(value, str):
        return value
    if is_empty(value):
        return ""
    if not isinstance(value, numbers.Number):
        raise BadRecordError(f"{field_name!r} must be text, not {encode_json(value)[:40]}")
    return encode_json(value) if isinstance(value, bool) else str(value)


def _has_unified_fields(item: Any) -> bool:
    """Return whether `item` was exported from an Arrow table, which adds null tool arguments."""
    return (
        isinstance(item, dict) and item.get("role") == "user" and item.get("tool_calls", 0) is None
    )


def _parse_message(item: Message) -> Message:
    # A table gives every message the fields of all the others, as nulls.
    message = {key: value for key, value in item.items() if value is not None}
    for name in _UNSUPPORTED_FIELDS:
        if not is_empty(message.get(name)):
            raise BadRecordError(f"the field {name!r} is not supported, and would be lost")
    original_role = str(message.pop("from", message.get("role")))
    role = original_role.strip().lower()
    message["role"] = _ROLE_ALIASES.get(role, original_role)
    for alias in ("value", "refusal"):
        if alias in message and is_empty(message.get("content")):
            message["content"] = message.pop(alias)

    if not any(message.get(name) for name in REASONING_FIELDS):
        reasonings = (_extract_reasoning(message.get(name)) for name in _REASONING_ALIASES)
        if reasoning := next(filter(None, reasonings), ""):
            message["reasoning_content"] = reasoning

    tool_calls = _parse_tool_calls(message.pop("tool_calls", None), "tool_calls")
    legacy_calls = [
        call
        for name in _TOOL_CALL_ROLES
        if not isinstance(message.get(name), bool)  # a flag that only describes the message
        for call in _parse_tool_calls(message.pop(name, None), name)
    ]
    if role in _TOOL_CALL_ROLES:
        legacy_calls += _parse_tool_calls(message.get("content"), role)
        message |= {"role": "assistant", "content": ""}
    if tool_calls := tool_calls + list(map(nest_function, legacy_calls)):
        message["tool_calls"] = tool_calls
    if "content" in message or not tool_calls:
        message["content"] = _parse_content(message)
    get_target_flag(message)  # validates the flags
    return message


def _extract_reasoning(value: Any) -> str:
    """Return the text of reasoning blocks, without their signatures and encrypted data."""
    if isinstance(value, list):
        return "".join(map(_extract_reasoning, value))
    if isinstance(value, dict):
        value = [value.get(key) for key in ("text", "summary", *REASONING_PART_TYPES)]
    return extract_text(value)


def _decode_items(value: Any) -> list[Any]:
    """Decode a list, a single item or null. The value, or each item, may be JSON text."""
    decoded = decode_cell(value)
    if is_empty(decoded):
        return []
    return list(map(decode_json, decoded if isinstance(decoded, list) else [decoded]))


def _parse_tool_calls(value: Any, field_name: str) -> list[dict[str, Any]]:
    calls = []
    for call in _decode_items(value):
        if not isinstance(call, dict) or not isinstance(call.get("function"), dict | None):
            raise BadRecordError(f"each call in {field_name!r} must be a JSON object")
        calls.append({key: item for key, item in call.items() if item is not None})
    return calls


def _parse_content(message: Message) -> Any:
    content = message.get("content")
    if content and has_parts(message):
        return list(map(_parse_part, content))
    if message["role"] not in TOOL_ROLES or not isinstance(content, dict | list):
        return convert_to_text(content, "content")
    # A list of plain values has no keys by which to check that a template writes all of it.
    items = content if isinstance(content, list) else [content]
    is_structured = bool(content) and all(isinstance(item, dict) and item for item in items)
    return content if is_structured else encode_json(content)


def _is_typed_part(item: Any) -> bool:
    part_type = str(item.get("type")) if isinstance(item, dict) else ""
    return part_type in TEXT_PART_TYPES or bool(_MEDIA_PART_TYPE.fullmatch(part_type))


def _parse_part(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict):
        part = {"text": convert_to_text(part, "content")}
    part = {key: value for key, value in part.items() if value is not None}
    part_type = str(part.setdefault("type", "text" if "text" in part else next(iter(part), "")))
    for name in (part_type, *part):
        if _MEDIA_PART_TYPE.fullmatch(name):
            raise BadRecordError(
                f"content of type {name[:40]!r} is not supported, and would be lost"
            )
    if part_type in TEXT_PART_TYPES:
        part["text"] = convert_to_text(part.get("text"), "text")
    return part
