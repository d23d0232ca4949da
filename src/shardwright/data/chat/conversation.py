"""Rendering a conversation with its model's chat template, and locating its targets."""

import contextlib
import datetime
import functools
import inspect
import re
from typing import Any, NamedTuple

from jinja2 import TemplateError

from shardwright.data.cells import decode_json, encode_json
from shardwright.data.chat.formats import decode_arguments, generate_formats
from shardwright.data.chat.fragments import VARIABLES_INDEX, FragmentId, Rendering, Span
from shardwright.data.chat.messages import Message, check_roles, extract_text, has_parts
from shardwright.data.chat.targets import TAG_PATTERN, TargetFinder
from shardwright.data.errors import BadRecordError, summarize_error
from shardwright.data.records import ChatRecord, check_encodable
from shardwright.data.tokenizer import TextEncoder

MAX_CONVERSATION_CHARACTERS = 1 << 22
# This is the default date of Llama's template. The current date would make tokens irreproducible.
_FIXED_DATE = datetime.date(2024, 7, 26)
_DATE_VARIABLES = {"date_string": f"{_FIXED_DATE:%d %b %Y}"}
_STRFTIME_NOW_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_KEY_SEPARATOR = re.compile(r"""["']?\s*[:=]""")


class RenderedChat(NamedTuple):
    """The text of a conversation, and the parts of it that are trained on."""

    text: str
    target_spans: list[Span]  # ranges of characters
    needs_special_tokens: bool  # no template was applied, so BOS and EOS must be added
    dropped_reasoning_count: int = 0  # earlier turns whose reasoning the template omits
    is_unterminated: bool = False  # the template writes no stop token after the last answer


class ChatTemplate:
    """One Jinja chat template, which does not need `{% generation %}` markers."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer = tokenizer
        self._source = _STRFTIME_NOW_CALL.sub(
            lambda call: repr(_FIXED_DATE.strftime(call[2])), source
        )
        tags = {"<think>", "</think>", *re.findall(TAG_PATTERN, source)}
        self._delimiters = re.compile(f"({'|'.join(map(re.escape, sorted(tags)))})")
        self._target_finder = TargetFinder(
            self._apply_template, tokenizer.get_added_vocab(), tokenizer.eos_token
        )

    def render_chat(self, chat: ChatRecord) -> RenderedChat:
        """Render `chat`, or raise `BadRecordError` if the template fails or loses content."""
        check_roles(chat.messages, self._source)
        rendering = self._render_completely(chat)
        spans, is_unterminated = self._target_finder.find_targets(rendering)
        missing_ids = rendering.fragments.keys() - rendering.spans.keys()
        dropped_reasoning_count = len({message_index for message_index, _ in missing_ids})
        self._check_control_tokens(rendering)
        return RenderedChat(
            check_encodable(rendering.text), spans, False, dropped_reasoning_count, is_unterminated
        )

    def find_stop_token(self, chat: ChatRecord) -> str | None:
        """Return the tag with which the template ends the last answer, if there is one."""
        stop_tags = self._target_finder.get_turn_format(self._render_completely(chat)).stop_tags
        return stop_tags[0] if stop_tags else None

    def _apply_template(
        self, messages: list[Message], variables: dict[str, Any], **options: Any
    ) -> Any:
        options = {**_DATE_VARIABLES, **variables, "tokenize": False, **options}
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self._source, **options
            )
        except Exception as error:  # a template can raise anything
            raise BadRecordError(f"the chat template fails: {summarize_error(error)}") from error

    def _render_completely(self, chat: ChatRecord) -> Rendering:
        """Render the first representation of `chat` from which the template loses nothing."""
        errors: list[BadRecordError] = []
        losses: list[list[str]] = []
        for converted in generate_formats(chat):
            try:
                rendering = Rendering(converted, self._apply_template, self._delimiters)
            except BadRecordError as error:
                errors.append(error)
                continue
            if not (lost_fields := _describe_lost_fields(rendering)):
                return self._prefer_native_arguments(rendering)
            losses.append(lost_fields)
        if losses:
            raise BadRecordError(f"the chat template does not write {min(losses, key=len)[0]}")
        # A message from the template's `raise_exception` is more informative than a type error.
        raise next((error for error in errors if type(error.__cause__) is TemplateError), errors[0])

    def _prefer_native_arguments(self, rendering: Rendering) -> Rendering:
        """Decode tool arguments if the template has a syntax of its own for an object's items."""
        encoded = [
            fragment.text for fragment in rendering.fragments.values() if fragment.kind == "json"
        ]
        arguments = next(
            (value for value in map(decode_json, encoded) if isinstance(value, dict) and value),
            None,
        )
        if arguments is None:
            return rendering
        messages = list(map(decode_arguments, rendering.chat.messages))
        with contextlib.suppress(BadRecordError):
            decoded = Rendering(
                rendering.chat._replace(messages=messages), self._apply_template, self._delimiters
            )
            is_generic = encode_json(arguments) in decoded.text or str(arguments) in decoded.text
            if not is_generic and not _describe_lost_fields(decoded):
                return decoded
        return rendering

    def _check_control_tokens(self, rendering: Rendering) -> None:
        """Reject a control token inside a message if the tokenizer would encode it as text."""
        if not getattr(self._tokenizer, "sanitize_control_tokens", False):
            return
        chat = rendering.chat
        expected_ids = self._apply_template(
            chat.messages, chat.variables, tokenize=True, return_dict=False
        )
        if expected_ids != self._tokenizer.encode(rendering.text, add_special_tokens=False):
            raise BadRecordError(
                "a message has the text of a control token, and the tokenizer sets "
                "sanitize_control_tokens"
            )


class ChatTemplateSet:
    """The chat templates of a tokenizer, selected for each conversation as `transformers` does."""

    def __init__(self, encoder: TextEncoder) -> None:
        self._tokenizer = encoder.hf_tokenizer
        self._get_template = functools.cache(functools.partial(ChatTemplate, self._tokenizer))
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        self._reserved_names = {*parameters, "messages", "conversations"} - {"tools", "documents"}

    def select_template(self, variables: dict[str, Any]) -> ChatTemplate:
        if reserved := self._reserved_names & variables.keys():
            raise BadRecordError(
                f"chat_template_kwargs cannot set {min(reserved)!r}, which is an argument of "
                "apply_chat_template and not a template variable"
            )
        try:
            source = self._tokenizer.get_chat_template(tools=variables.get("tools"))
        except ValueError:
            raise BadRecordError(
                "none of the tokenizer's chat templates is named default; set data.chat_template"
            ) from None
        return self._get_template(source)


def _describe_lost_fields(rendering: Rendering) -> list[str]:
    """Describe each field that the template omits or corrupts, except earlier turns' reasoning."""
    messages = rendering.chat.messages
    last_turn = max(
        index for index, message in enumerate(messages) if message["role"] in ("user", "assistant")
    )
    rendered_indices = {message_index for message_index, _ in rendering.spans}
    losses = []
    for fragment_id, fragment in rendering.fragments.items():
        index = fragment_id[0]
        if fragment_id in rendering.spans and not _is_rendered_as_other_type(
            rendering, fragment_id
        ):
            continue
        if index == VARIABLES_INDEX:
            losses.append(f"the record's {fragment.field}; data.ignore_fields can name that field")
            continue
        role = messages[index]["role"]
        is_reasoning = fragment.kind == "reasoning" and role == "assistant"
        is_omitted = fragment_id not in rendering.spans
        if is_reasoning and is_omitted and index < last_turn and index in rendered_indices:
            continue
        name = "reasoning" if is_reasoning else fragment.field
        losses.append(f"{name} of message {index + 1} ({role}), which would be lost")
    return losses


def _is_rendered_as_other_type(rendering: Rendering, fragment_id: FragmentId) -> bool:
    """Return whether the template has rendered a fragment's value as if it had another type."""
    fragment, (start, end) = rendering.fragments[fragment_id], rendering.spans[fragment_id]
    text = rendering.text
    if fragment.kind == "json":  # JSON text that is encoded again
        return text[start - 1 : start] + text[end : end + 1] in ('""', "{}")
    if fragment.kind == "key" and fragment.field == "content":  # a result's keys without values
        return not _KEY_SEPARATOR.match(text, end)
    previous = rendering.fragments.get((fragment_id[0], fragment_id[1] - 1))
    if fragment.field != "content" or (previous and previous.field == "content"):
        return False
    message = rendering.chat.messages[fragment_id[0]]
    return has_parts(message) and any(  # typed parts that are printed as a list
        text.find(printed, max(start - len(printed), 0), end + len(printed)) >= 0
        for printed in (str(message["content"]), encode_json(message["content"]))
    )


def find_stop_token_ids(encoder: TextEncoder, variables: dict[str, Any]) -> list[int]:
    """Return the special tokens that end the last answer and a tool call, in that order.

    The result is empty if no special token ends the answer.
    """
    templates, token_ids = ChatTemplateSet(encoder), encoder.hf_tokenizer.get_added_vocab()
    for roles in (("user", "assistant"), ("system", "user", "assistant")):
        messages = [{"role": role, "content": "Hello."} for role in roles]
        try:
            chat = ChatRecord(messages, [len(roles) - 1], variables)
            stop_token = templates.select_template(variables).find_stop_token(chat)
        except BadRecordError:  # the template may require other roles
            continue
        if stop_token not in token_ids:
            break
        tool_call = _render_tool_call(templates, messages, variables)
        terminator = max(filter(tool_call.endswith, token_ids), key=len, default=stop_token)
        return [token_ids[token] for token in dict.fromkeys((stop_token, terminator))]
    return []


def _render_tool_call(
    templates: ChatTemplateSet, messages: list[Message], variables: dict[str, Any]
) -> str:
    """Return the targets of a tool call before the last of `messages`, or "" if it is refused."""
    name, call_id = "get_time", "call00001"
    parameters = {"type": "object", "properties": {}, "required": []}
    schema = {"name": name, "description": "Returns the time.", "parameters": parameters}
    call = {"type": "function", "id": call_id, "function": {"name": name, "arguments": {}}}
    exchange: list[Message] = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "12:00", "name": name, "tool_call_id": call_id},
    ]
    variables = variables | {"tools": [{"type": "function", "function": schema}]}
    chat = ChatRecord([*messages[:-1], *exchange, messages[-1]], [len(messages) - 1], variables)
    try:
        rendered = templates.select_template(variables).render_chat(chat)
    except BadRecordError:
        return ""
    return "".join(rendered.text[start:end] for start, end in rendered.target_spans[:1])


def render_conversation(chat: ChatRecord, templates: ChatTemplateSet | None) -> RenderedChat:
    """Render `chat`. Without `templates`, only a pair is accepted, and is concatenated."""
    character_count = len(extract_text(chat.messages))
    if character_count > MAX_CONVERSATION_CHARACTERS:
        raise BadRecordError(
            f"a conversation's limit is {MAX_CONVERSATION_CHARACTERS:,} characters, "
            f"not {character_count:,}"
        )
    if templates:
        return templates.select_template(chat.variables).render_chat(chat)
    if not chat.is_pair or chat.variables:
        subject = repr(min(chat.variables)) if chat.is_pair else "a conversation"
        raise BadRecordError(
            f"{subject} needs a chat template and there is none; set data.chat_template to a "
            "Jinja file or to a model that has one"
        )
    prompt = "\n\n".join(message["content"] for message in chat.messages[:-1])
    text = check_encodable(prompt + chat.messages[-1]["content"])
    return RenderedChat(text, [(len(prompt), len(text))], needs_special_tokens=True)
