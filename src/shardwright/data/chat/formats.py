"""Equivalent representations of a conversation, since templates disagree on which they accept."""

import itertools
from collections.abc import Iterator
from typing import Any

from shardwright.data.cells import decode_json, encode_json
from shardwright.data.chat.messages import (
    REASONING_FIELDS,
    REASONING_PART_TYPES,
    TEXT_PART_TYPES,
    Message,
    extract_text,
    has_parts,
    nest_function,
)
from shardwright.data.records import ChatRecord

_COMMON_ROLES = {"developer": "system", "ipython": "tool"}


def generate_formats(chat: ChatRecord) -> Iterator[ChatRecord]:
    """Yield `chat` as the record has it, then each other distinct representation."""
    yield chat
    yielded = [chat]
    for conversions in itertools.product(
        (None, _convert_content_to_text, _convert_content_to_parts),
        (None, _toggle_empty_content),
        (None, decode_arguments, _encode_arguments),
    ):
        messages, variables = chat.messages, chat.variables
        for convert in filter(None, conversions):
            messages = list(map(convert, messages))
        if conversions[-1] and isinstance(variables.get("tools"), list):
            variables = variables | {"tools": list(map(nest_function, variables["tools"]))}
        converted = chat._replace(messages=messages, variables=variables)
        if converted not in yielded:
            yielded.append(converted)
            yield converted


def _convert_content_to_text(message: Message) -> Message:
    """Convert the content to a string.

    Also use the most common name for the role, and store the reasoning under all of its names.
    """
    converted = message | {"role": _COMMON_ROLES.get(message["role"], message["role"])}
    content = message.get("content", "")
    reasoning = next((message[name] for name in REASONING_FIELDS if message.get(name)), "")
    if has_parts(message):
        texts = [part["text"] for part in content if part["type"] in TEXT_PART_TYPES]
        thoughts = [
            part.get(part["type"], part.get("text"))
            for part in content
            if part["type"] in REASONING_PART_TYPES and not reasoning
        ]
        if len(texts) + len(thoughts) == len(content):
            converted["content"] = "".join(texts)
            reasoning = reasoning or extract_text(thoughts)
    elif not isinstance(content, str):
        converted["content"] = encode_json(content)
    for name in REASONING_FIELDS:
        if reasoning and not converted.get(name):
            converted[name] = reasoning
    return converted


def _convert_content_to_parts(message: Message) -> Message:
    converted = _convert_content_to_text(message)
    if isinstance(converted.get("content"), str):
        converted["content"] = [{"type": "text", "text": converted["content"]}]
    return converted


def _toggle_empty_content(message: Message) -> Message:
    """Add or remove the empty content of a tool call, because templates require either form."""
    if "tool_calls" not in message or extract_text(message.get("content")):
        return message
    if "content" in message:
        return {key: value for key, value in message.items() if key != "content"}
    return message | {"content": ""}


def decode_arguments(message: Message) -> Message:
    return _replace_arguments(message, as_text=False)


def _encode_arguments(message: Message) -> Message:
    return _replace_arguments(message, as_text=True)


def _replace_arguments(message: Message, as_text: bool) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in map(nest_function, message["tool_calls"]):
        function = call.get("function", {})
        arguments: Any = function.get("arguments") or {}
        if not as_text:
            arguments = decode_json(arguments)
        elif not isinstance(arguments, str):
            arguments = encode_json(arguments)
        function = function | {"arguments": arguments}
        calls.append(call | {"type": call.get("type", "function"), "function": function})
    return message | {"tool_calls": calls}
