"""Extending an answer's fragments to its whole turn, from the generation prompt to the stop token.

The text between two fragments is a gap: the end of one turn and the header of the next. Where it
divides is found by rendering a short window of the conversation that ends there. The result is
cached by gap, so the cost is linear in the number of turns.
"""

import bisect
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from shardwright.data.chat.fragments import (
    VARIABLES_INDEX,
    FragmentId,
    FragmentMarker,
    Rendering,
    Span,
    count_common_prefix,
    remove_markers,
)
from shardwright.data.chat.messages import Message
from shardwright.data.errors import BadRecordError

# Markup such as <|im_end|> or [INST], whether or not the tokenizer has it as one token.
TAG_PATTERN = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]|◁/?\w{1,40}▷"
_MAX_CACHE_ENTRIES = 1024
_PLACEHOLDER = "5463728190"  # the content of a message that only shows the markup around it


class TurnFormat(NamedTuple):
    """How a template delimits an answer that is only text."""

    stop_tags: list[str]  # the one that ends the last turn is first
    ends_at_next_role: bool  # nothing ends a turn but the role tag of the next one
    has_generation_prompt: bool
    uses_parts: bool  # content must be a list of typed parts


class _FragmentBlock(NamedTuple):
    """Consecutive fragments of one message."""

    message_index: int
    is_generated: bool
    start: int
    end: int
    last_fragment_id: FragmentId
    is_interrupted: bool = False  # more of the message follows a tool's result


class TargetSpans(NamedTuple):
    spans: list[Span]
    is_unterminated: bool  # the last answer has no stop token


class TargetFinder:
    """Finds the targets in the conversations of one template."""

    def __init__(
        self, render: Callable[..., str], added_tokens: Collection[str], eos_token: str
    ) -> None:
        self._render = render
        self._eos_token = eos_token
        self._added_tokens = added_tokens
        irregular_tokens = [
            token
            for token in added_tokens
            if token.strip() and not re.fullmatch(TAG_PATTERN, token)
        ]
        tags = [*map(re.escape, sorted(irregular_tokens, key=len, reverse=True)), TAG_PATTERN]
        self._tag_pattern = re.compile("|".join(tags))
        self._unit_pattern = re.compile("|".join([*tags, r"\w+", r"[\s\S]"]))
        self._turn_format: TurnFormat | None = None
        self._header_lengths: dict[tuple[str, ...], int] = {}

    def find_targets(self, rendering: Rendering) -> TargetSpans:
        """Return the span of each answer, from the end of its header through its stop token."""
        messages, text = rendering.chat.messages, rendering.text
        turn_format = self.get_turn_format(rendering)
        blocks = _group_fragments(rendering)
        answer_indices = set(rendering.chat.answer_indices)
        windows = _WindowRenderer(rendering, self._render)
        # These inputs can change the generation prompt without changing the gap.
        options = {
            name: value for name, value in rendering.chat.variables.items() if name != "tools"
        }
        system = messages[0].get("content") if messages[0]["role"] == "system" else None
        cache_scope = repr((options, "tools" in rendering.chat.variables, system))
        if len(self._header_lengths) > _MAX_CACHE_ENTRIES:
            self._header_lengths.clear()

        spans = []
        previous_turn_end = 0
        for index, block in enumerate(blocks):
            if not block.is_generated:
                continue
            gap_end = blocks[index + 1].start if index + 1 < len(blocks) else len(text)
            closing_length = self._measure_closing(
                text[block.end : gap_end], block, windows, turn_format
            )
            turn_end = block.end + closing_length
            if block.message_index in answer_indices:
                previous = blocks[index - 1] if index else None
                gap_start = previous.end if previous else 0
                gap = text[gap_start : block.start]
                previous_role = messages[previous.message_index]["role"] if previous else ""
                key = (gap, previous_role, cache_scope)
                if key not in self._header_lengths:
                    prompt = windows.render_prompt(block, previous, turn_format)
                    self._header_lengths[key] = self._count_common_units(gap, prompt)
                turn_start = gap_start + self._header_lengths[key]
                spans.append((max(turn_start, previous_turn_end), turn_end))
            previous_turn_end = turn_end
        is_unterminated = turn_format.ends_at_next_role and len(messages) - 1 in answer_indices
        return TargetSpans(spans, is_unterminated)

    def get_turn_format(self, rendering: Rendering) -> TurnFormat:
        """Return the turn format, which is detected once by appending answers to a real prompt."""
        if self._turn_format is None:
            try:
                self._turn_format = self._detect_turn_format(rendering, uses_parts=False)
            except BadRecordError:
                self._turn_format = self._detect_turn_format(rendering, uses_parts=True)
        return self._turn_format

    def _detect_turn_format(self, rendering: Rendering, uses_parts: bool) -> TurnFormat:
        variables = rendering.chat.variables
        prompt = list(
            itertools.takewhile(
                lambda message: message["role"] != "assistant", rendering.chat.messages
            )
        )
        if not prompt or prompt[-1]["role"] != "user":
            prompt.append(_create_message("user", uses_parts))

        def render_gap(*roles: str) -> str:
            """Return the text from the first answer to the next message, or to the end."""
            marker = FragmentMarker(rendering.delimiters)
            turns = [_create_message(role, uses_parts) for role in roles]
            turns = [marker.mark_message(turn, index) for index, turn in enumerate(turns)]
            text, spans = remove_markers(self._render([*prompt, *turns], variables))
            if (0, 0) not in spans:
                raise BadRecordError("the chat template omits the content of answers")
            return text[spans[0, 0][1] : spans[1, 0][0] if (1, 0) in spans else None]

        final_gap = render_gap("assistant")
        try:
            inner_gap = render_gap("assistant", "user", "assistant")
        except BadRecordError:  # the template is for single turns
            inner_gap = final_gap
        length = self._count_common_units(inner_gap, final_gap)
        shared_tags = self._tag_pattern.findall(final_gap[:length])
        shared_tags = [tag for tag in shared_tags if tag in self._added_tokens] or shared_tags
        if shared_tags:
            # Plain text after the shared tags is the role in a header that is always written.
            has_header = bool(self._tag_pattern.sub("", final_gap[length:]).strip())
            stop_tags = [shared_tags[0] if has_header else shared_tags[-1]]
        else:
            matches = (
                self._tag_pattern.match(gap[length:].lstrip()) for gap in (final_gap, inner_gap)
            )
            stop_tags = [match[0] for match in matches if match]
        ends_at_next_role = bool(stop_tags) and not final_gap.strip()
        with_prompt = self._render(prompt, variables, add_generation_prompt=True)
        has_generation_prompt = with_prompt != self._render(prompt, variables)
        return TurnFormat(stop_tags, ends_at_next_role, has_generation_prompt, uses_parts)

    def _measure_closing(
        self,
        gap: str,
        block: _FragmentBlock,
        windows: "_WindowRenderer",
        turn_format: TurnFormat,
    ) -> int:
        """Return the length of the start of `gap` that the model generates after `block`."""
        stop_tags = (*turn_format.stop_tags, self._eos_token)
        if gap.startswith(stop_tags):
            return next(len(tag) for tag in stop_tags if gap.startswith(tag))
        length = self._count_common_units(gap, windows.render_closing(block, gap))
        next_tag = self._tag_pattern.match(gap, len(gap) - len(gap[length:].lstrip()))
        for tag in self._tag_pattern.finditer(gap, 0, next_tag.end() if next_tag else length):
            if tag[0] in stop_tags:
                return tag.end()
        if next_tag and turn_format.ends_at_next_role:
            return next_tag.end()
        return len(gap[:length].rstrip()) or length

    def _count_common_units(self, first: str, second: str) -> int:
        """Return the length of the common prefix, which does not end inside a tag or a word."""
        units = self._unit_pattern.findall(first)
        return sum(
            map(len, units[: count_common_prefix(units, self._unit_pattern.findall(second))])
        )


class _WindowRenderer:
    """Renders the conversation as if it ended at a message, without the turns in its middle."""

    def __init__(self, rendering: Rendering, render: Callable[..., str]) -> None:
        self._rendering = rendering
        self._render = render
        self._messages = rendering.chat.messages
        self._assistant_indices = [
            index for index, message in enumerate(self._messages) if message["role"] == "assistant"
        ]
        self._closings: dict[str, str] = {}

    def render_prompt(
        self, block: _FragmentBlock, previous: _FragmentBlock | None, turn_format: TurnFormat
    ) -> str:
        """Return what follows `previous` when the model is prompted to generate `block`."""
        last_index = max(block.message_index - 1, previous.message_index if previous else -1)
        if turn_format.has_generation_prompt and last_index >= 0:
            return self._render_after(previous, last_index, add_generation_prompt=True)
        answer = _create_message("assistant", turn_format.uses_parts)
        text = self._render_after(previous, last_index, answer)
        return text.partition(_PLACEHOLDER)[0].rstrip(" ")

    def render_closing(self, block: _FragmentBlock, gap: str) -> str:
        """Return what follows `block` when the conversation ends with it."""
        if block.message_index == len(self._messages) - 1 and not block.is_interrupted:
            return gap
        if gap not in self._closings:
            self._closings[gap] = self._render_after(block, block.message_index)
        return self._closings[gap]

    def _render_after(
        self, block: _FragmentBlock | None, last_index: int, *appended: Message, **options: Any
    ) -> str:
        """Render up to the message at `last_index`, and return the text after `block`."""
        indices = self._assistant_indices
        position = bisect.bisect_right(indices, block.message_index) if block else 0
        head = range(min(indices[0], last_index + 1))
        tail = range(indices[max(position - 1, 0)], last_index + 1)
        try:
            return self._render_window(block, [*head, *tail], appended, options)
        except BadRecordError:  # the template needs a message that the window omits
            return self._render_window(block, range(last_index + 1), appended, options)

    def _render_window(
        self,
        block: _FragmentBlock | None,
        window: Sequence[int],
        appended: Sequence[Message],
        options: dict[str, Any],
    ) -> str:
        rendering = self._rendering
        messages = {index: self._messages[index] for index in window}

        def render_messages() -> str:
            return self._render(
                [*messages.values(), *appended], rendering.chat.variables, **options
            )

        if block is None:
            return render_messages()
        index, fragment_id = block.message_index, block.last_fragment_id
        if fragment_id in rendering.inspected_ids:
            return render_messages().rpartition(
                rendering.text[slice(*rendering.spans[fragment_id])]
            )[2]
        marker = FragmentMarker(rendering.delimiters, {fragment_id})
        messages[index] = marker.mark_message(messages[index], index)
        if block.is_interrupted and rendering.fragments[fragment_id].field == "tool_calls":
            messages[index] |= {"content": "", "tool_responses": []}
        text, spans = remove_markers(render_messages())
        if fragment_id not in spans:
            raise BadRecordError(
                f"the chat template writes message {index + 1} only if a later one follows, so "
                "the answer next to it cannot be delimited"
            )
        return text[spans[fragment_id][1] :]


def _create_message(role: str, uses_parts: bool) -> Message:
    content = [{"type": "text", "text": _PLACEHOLDER}] if uses_parts else _PLACEHOLDER
    return {"role": role, "content": content}


def _group_fragments(rendering: Rendering) -> list[_FragmentBlock]:
    """Group the fragments into blocks, in the order of the text.

    A message has several blocks if the template renders tool results in the middle of it.
    """
    blocks: list[_FragmentBlock] = []
    for fragment_id, (start, end) in sorted(rendering.spans.items(), key=lambda item: item[1]):
        message_index, field = fragment_id[0], rendering.fragments[fragment_id].field
        if message_index == VARIABLES_INDEX:
            continue
        role = rendering.chat.messages[message_index]["role"]
        is_generated = role == "assistant" and field != "tool_responses"
        if blocks and blocks[-1][:2] == (message_index, is_generated):
            start = blocks.pop().start
        blocks.append(_FragmentBlock(message_index, is_generated, start, end, fragment_id))
    last_blocks = {block.message_index: block for block in blocks}
    return [
        block._replace(is_interrupted=block is not last_blocks[block.message_index])
        for block in blocks
    ]
