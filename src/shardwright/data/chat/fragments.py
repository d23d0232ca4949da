"""Finding where a chat template renders each string of a conversation.

A second rendering has a numbered marker on each side of every string. Without its markers it
equals the real text, so the markers give exact positions, and a missing one shows lost data.
"""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from shardwright.data.chat.messages import (
    REASONING_FIELDS,
    REASONING_PART_TYPES,
    TEXT_PART_TYPES,
    Message,
    has_parts,
)
from shardwright.data.errors import BadRecordError
from shardwright.data.records import ChatRecord

# Markers are digits, which no escaping or case conversion changes. After the prefix come the
# message index, the fragment's index in the message, and 0 for its start or 1 for its end.
_MARKER_PREFIX = "0918273645"
_MARKER = re.compile(rf"{_MARKER_PREFIX}([0-9]{{4}})([0-9]{{7}})([01])")
VARIABLES_INDEX = 9999  # in place of a message index, for tools and documents
# Other fields of a message that have text for the model. Any further ones are metadata.
_OTHER_TEXT_FIELDS = (
    *("refusal", "function_calls", "functions", "tools"),
    *("tool_responses", "tool_plan"),
)
_STRUCTURAL_KEYS = ("type", "id", "tool_use_id", "tool_call_id")

FragmentId = tuple[int, int]  # the message index, and the index in that message
Span = tuple[int, int]
RenderFunction = Callable[[list[Message], dict[str, Any]], str]


class Fragment(NamedTuple):
    """A string of the conversation that must be in the rendered text."""

    field: str  # the key in its message
    kind: str  # text, reasoning, json (encoded arguments) or key (whose value has no strings)
    text: str


class FragmentMarker:
    """Copies messages with markers around all fragments, or those in `selected_ids`."""

    def __init__(
        self, delimiters: re.Pattern[str], selected_ids: Collection[FragmentId] | None = None
    ) -> None:
        self.fragments: dict[FragmentId, Fragment] = {}
        self._delimiters = delimiters
        self._selected_ids = selected_ids
        self._message_index = self._fragment_count = 0

    def mark_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        self._message_index = VARIABLES_INDEX
        self._fragment_count = 0
        marked = dict(variables)
        for field, keys in (("tools", ("description", "name")), ("documents", ("text",))):
            if isinstance(variables.get(field), list):
                marked[field] = [
                    self._mark_first_key(item, keys, field) for item in variables[field]
                ]
        return marked

    def mark_message(self, message: Message, index: int) -> Message:
        self._message_index = index
        self._fragment_count = 0
        marked = dict(message)
        reasonings: dict[str, Any] = {}  # aliases with the same text are one fragment
        for field, value in message.items():
            if field == "content":
                marked[field] = self._mark_content(message)
            elif field == "tool_calls":
                marked[field] = list(map(self._mark_tool_call, value))
            elif field in REASONING_FIELDS:
                if str(value) not in reasonings:
                    reasonings[str(value)] = self._mark_json(value, field, "reasoning")
                marked[field] = reasonings[str(value)]
            elif field in _OTHER_TEXT_FIELDS:
                marked[field] = self._mark_json(value, field)
        return marked

    def _mark_content(self, message: Message) -> Any:
        content = message["content"]
        if isinstance(content, str):
            return self._mark_text(content)
        if not has_parts(message):
            return self._mark_json(content, "content", marks_keys=True)
        parts = []
        for part in content:
            if part["type"] in TEXT_PART_TYPES:
                parts.append(part | {"text": self._mark_text(part["text"])})
            elif part["type"] in REASONING_PART_TYPES:
                keys = (*REASONING_PART_TYPES, "text")
                parts.append(self._mark_first_key(part, keys, "content", "reasoning"))
            else:
                parts.append(self._mark_json(part, "content"))
        return parts

    def _mark_text(self, text: str) -> str:
        """Mark each segment between delimiters such as </think>, at which templates split text."""
        pieces = self._delimiters.split(text)
        if not any(piece.strip() for piece in pieces[::2]):
            return self._mark_string(text, "content", "text")
        for index in range(0, len(pieces), 2):
            is_delimited = index < len(pieces) - 1
            pieces[index] = self._mark_string(
                pieces[index], "content", "reasoning" if is_delimited else "text"
            )
        return "".join(pieces)

    def _mark_tool_call(self, call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return call | {"function": self._mark_tool_call(call["function"])}
        marked = dict(call)
        fragment_count = self._fragment_count
        for key in ("name", "arguments", "parameters", "args", "input"):
            if key != "name" and isinstance(call.get(key), str):
                marked[key] = self._mark_string(call[key], "tool_calls", "json")
            elif key in call:
                marked[key] = self._mark_json(call[key], "tool_calls", marks_keys=True)
        if self._fragment_count == fragment_count:  # nothing can show that the call is rendered
            self._add_fragment(Fragment("tool_calls", "text", ""))
        return marked

    def _mark_first_key(
        self, item: Any, keys: tuple[str, ...], field: str, kind: str = "text"
    ) -> Any:
        """Mark the first of `keys` that `item` has a value for, or else all of its strings."""
        if isinstance(item, dict):
            if "function" in item:
                return item | {"function": self._mark_first_key(item["function"], keys, field)}
            for key in keys:
                if item.get(key):
                    return item | {key: self._mark_json(item[key], field, kind)}
        return self._mark_json(item, field, kind)

    def _mark_json(
        self, value: Any, field: str, kind: str = "text", marks_keys: bool = False
    ) -> Any:
        """Mark the strings in `value`. With `marks_keys`, also keys whose values have none."""
        if isinstance(value, str):
            return self._mark_string(value, field, kind)
        if isinstance(value, list):
            return [self._mark_json(item, field, kind, marks_keys) for item in value]
        if not isinstance(value, dict):
            return value
        marked = {}
        for key, item in value.items():
            fragment_count = self._fragment_count
            if marks_keys or key not in _STRUCTURAL_KEYS:
                item = self._mark_json(item, field, kind, marks_keys)
            if marks_keys and self._fragment_count == fragment_count:
                # Both markers follow the key, which keeps the order of sorted keys.
                key = f"{key}{self._add_fragment(Fragment(field, 'key', ''))}"
            marked[key] = item
        return marked

    def _mark_string(self, text: str, field: str, kind: str) -> str:
        """Leave surrounding whitespace outside the markers, where the template can trim it."""
        stripped = text.strip()
        if not stripped:
            return text
        start = len(text) - len(text.lstrip())
        marked = self._add_fragment(Fragment(field, kind, stripped))
        return text[:start] + marked + text[start + len(stripped) :]

    def _add_fragment(self, fragment: Fragment) -> str:
        fragment_id = (self._message_index, self._fragment_count)
        self._fragment_count += 1
        self.fragments[fragment_id] = fragment
        if self._selected_ids is not None and fragment_id not in self._selected_ids:
            return fragment.text
        marker = f"{_MARKER_PREFIX}{fragment_id[0]:04}{fragment_id[1]:07}"
        return f"{marker}0{fragment.text}{marker}1"


def remove_markers(marked_text: str) -> tuple[str, dict[FragmentId, Span]]:
    """Return the text without markers, and the first complete occurrence of each fragment."""
    starts: dict[FragmentId, int] = {}
    spans: dict[FragmentId, Span] = {}
    removed_length = 0
    for match in _MARKER.finditer(marked_text):
        fragment_id = (int(match[1]), int(match[2]))
        position = match.start() - removed_length
        removed_length += len(match[0])
        if match[3] == "0":
            starts[fragment_id] = position
        elif fragment_id in starts:
            spans.setdefault(fragment_id, (starts[fragment_id], position))
    return _MARKER.sub("", marked_text), spans


class Rendering:
    """The text of a conversation, and the span of each fragment that is in it."""

    def __init__(
        self, chat: ChatRecord, render: RenderFunction, delimiters: re.Pattern[str]
    ) -> None:
        self.chat = chat
        self.delimiters = delimiters
        self._render = render
        self.text = render(chat.messages, chat.variables)
        self.fragments: dict[FragmentId, Fragment] = {}
        self.spans: dict[FragmentId, Span] = {}
        self.inspected_ids: set[FragmentId] = set()  # whose markers change the template's output
        self._locate_fragments(None)

    def _locate_fragments(self, selected_ids: list[FragmentId] | None) -> None:
        """If markers change what the template does, bisect to the fragments that cause it."""
        marker = FragmentMarker(self.delimiters, set(selected_ids) if selected_ids else None)
        messages = [
            marker.mark_message(message, index) for index, message in enumerate(self.chat.messages)
        ]
        variables = marker.mark_variables(self.chat.variables)
        self.fragments = marker.fragments
        try:
            text, spans = remove_markers(self._render(messages, variables))
        except BadRecordError:
            text, spans = None, {}
        fragment_ids = selected_ids or list(self.fragments)
        if text == self.text:
            self.spans |= spans
        elif len(fragment_ids) > 1:
            middle = len(fragment_ids) // 2
            self._locate_fragments(fragment_ids[:middle])
            self._locate_fragments(fragment_ids[middle:])
        elif text is not None:
            self.inspected_ids.update(fragment_ids)
            for fragment_id in spans.keys() & fragment_ids:
                self.spans[fragment_id] = self._align_span(text, spans[fragment_id])

    def _align_span(self, other_text: str, span: Span) -> Span:
        """Translate a span of `other_text`, which differs from the real text in few places."""
        start, end = span
        content = other_text[start:end]
        shift = len(self.text) - len(other_text)
        for candidate in (start, start + shift):
            if candidate >= 0 and self.text.startswith(content, candidate):
                return candidate, candidate + len(content)
        start = count_common_prefix(self.text, other_text[:start])
        suffix_length = count_common_prefix(self.text[start:][::-1], other_text[end:][::-1])
        return start, len(self.text) - suffix_length


def count_common_prefix(first: Collection[str], second: Collection[str]) -> int:
    """Return the number of leading items that `first` and `second` share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next(
        (index for index, (left, right) in pairs if left != right), min(len(first), len(second))
    )
