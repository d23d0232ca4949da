"""Interpreting a record as text, token ids, a conversation, or a prompt and its completion."""

import functools
import itertools
import re
from typing import Any, NamedTuple

from shardwright.data import unsupported_fields
from shardwright.data.cells import decode_cell, encode_json, is_empty
from shardwright.data.chat.messages import (
    Message,
    check_roles,
    convert_to_text,
    extract_text,
    is_answer,
    is_message,
    nest_function,
    parse_history,
    parse_messages,
    parse_tools,
)
from shardwright.data.errors import BadRecordError
from shardwright.data.unsupported_fields import TARGET_MASKS, check_fields, select_rules
from shardwright.settings.data import DataSettings

NO_TARGET = -100
# Part of the token store's cache key. Increment it when the same record gives other ids or labels.
RECORD_FORMAT_VERSION = 2
NESTING_ERROR_MESSAGE = "a value is nested too deeply"
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", *TARGET_MASKS)
_SYSTEM_FIELDS = ("system", "system_prompt")
_CHAT_CONTEXT_FIELDS = (
    *_SYSTEM_FIELDS,
    *("history", "tools", "functions", "documents", "chat_template_kwargs"),
)
# A value of these is a document even if it looks like a list of messages, as a JSON file may.
_DOCUMENT_FIELDS = ("text", "content")
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")


class TextRecord(NamedTuple):
    """A document's text. If `is_partial`, the next record continues the document."""

    text: str
    is_partial: bool = False


class TokenRecord(NamedTuple):
    """A document that is already tokenized."""

    ids: list[int]
    labels: list[int] | None


class ChatRecord(NamedTuple):
    """A conversation in the message format of `transformers`."""

    messages: list[Message]
    answer_indices: list[int]  # the messages that are targets
    variables: dict[str, Any]  # for the template: tools, documents and chat_template_kwargs
    is_pair: bool = False  # a prompt and its answer, which need no template


Record = TextRecord | TokenRecord | ChatRecord
BLANK_RECORD = TextRecord("")


@functools.lru_cache(maxsize=1024)
def normalize_field_name(name: str) -> str:
    """Return `name` without the case and whitespace variations of spreadsheet headers."""
    return name.strip().lower()


class RecordParser:
    """Converts JSON objects and table rows to records, using the field names in `data`.

    A record that cannot be trained on completely raises `BadRecordError`.
    """

    def __init__(self, data: DataSettings, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.text_fields = list(dict.fromkeys([data.field, *data.field.split(",")]))
        self.prompt_fields = data.prompt_field or ["prompt"]
        self.completion_field = data.completion_field or "completion"
        self.prefers_pair = bool(data.prompt_field or data.completion_field)
        self._template_kwargs = data.chat_template_kwargs
        self._ignored_fields = set(map(normalize_field_name, data.ignore_fields))
        selected_names = [*self.text_fields, *self.prompt_fields, self.completion_field]
        self._selected_fields = set(map(normalize_field_name, selected_names))
        self._text_rules = select_rules(unsupported_fields.TEXT_RULES, self._selected_fields)
        self._chat_rules = select_rules(unsupported_fields.CHAT_RULES, self._selected_fields)
        self._pair_rules = select_rules(unsupported_fields.PAIR_RULES, self._selected_fields)
        # A table must have at least one of these columns.
        self.primary_fields = {*self._selected_fields, *_CHAT_FIELDS, "input_ids"}
        self.primary_fields -= self._ignored_fields
        # The columns to read from a table: those that are used, and those that may be refused.
        self.known_fields = {
            *self.primary_fields,
            *_TOKEN_FIELDS,
            *_CHAT_CONTEXT_FIELDS,
            *self._pair_rules,
            *unsupported_fields.TOKEN_RULES,
        } - self._ignored_fields
        self._other_fields = self.known_fields - {normalize_field_name(data.field)}
        self._reads_documents = data.field in self.primary_fields and data.field in _DOCUMENT_FIELDS
        # The ways records were read (field, chat, pair), and the prompt fields that they had.
        self.usage: dict[str, bool] = {}

    def describe_missing_fields(self, names: Any) -> str:
        """Return the error message for a record or table that has only the fields `names`."""
        pair = " and ".join(map(repr, [*self.prompt_fields, self.completion_field]))
        return (
            f"no field {self.text_fields[0]!r}, 'messages', 'input_ids' or {pair}; its fields are "
            f"{', '.join(names)[:200] or 'none'} (data.field names the one with the text, "
            "data.prompt_field and data.completion_field a pair)"
        )

    def find_absent_prompt_fields(self) -> list[str]:
        """Return the entries of `data.prompt_field` that no pair read so far has had."""
        if "pair" not in self.usage:
            return []
        return [name for name in self.prompt_fields if f"prompt_field {name}" not in self.usage]

    def parse_record(self, record: Any) -> Record:
        """Return the record for a decoded JSON value, or `BLANK_RECORD` if it has no content."""
        if not isinstance(record, dict):
            raise BadRecordError("not a JSON object; each record must be one")
        text = record.get(self.text_fields[0]) if self._reads_documents else None
        if (
            isinstance(text, str)
            and not self.prefers_pair
            and self._other_fields.isdisjoint(map(normalize_field_name, record))
        ):
            self.usage["field"] = True
            return TextRecord(check_encodable(text))  # the usual case: text, and at most metadata
        try:
            return self._parse_object(record)
        except RecursionError:
            raise BadRecordError(NESTING_ERROR_MESSAGE) from None

    def _parse_object(self, record: dict[str, Any]) -> Record:
        values = {normalize_field_name(name): value for name, value in record.items()}
        if len(values) < len(record):  # names differ only in case, so the exact spelling wins
            names = (
                *self.known_fields,
                *self.text_fields,
                *self.prompt_fields,
                self.completion_field,
            )
            values |= {normalize_field_name(name): record[name] for name in names if name in record}
        for name in self._ignored_fields:
            values.pop(name, None)

        if values.get("input_ids") not in (None, ""):
            check_fields(values, unsupported_fields.TOKEN_RULES)
            return self._parse_token_ids(values)
        if self.prefers_pair and self._has_pair(values):
            return self._parse_pair(record, values)
        for name in (*self.text_fields, *_CHAT_FIELDS):
            value = values.get(normalize_field_name(name))
            if value in (None, "") or value != value:  # pandas writes null as NaN
                continue
            self.usage["field" if name in self.text_fields else "chat"] = True
            if normalize_field_name(name) not in _DOCUMENT_FIELDS:
                value = _decode_messages(value)
            if normalize_field_name(name) in _CHAT_FIELDS or isinstance(value, list):
                return self._parse_conversation(values, parse_messages(value, name))
            if not isinstance(value, str):
                raise BadRecordError(f"{name!r} must be text, not {encode_json(value)[:40]}")
            check_fields(values, self._text_rules)
            if self.text_fields == ["text"]:
                self._check_answers_in_text(values, value)
            return TextRecord(check_encodable(value))
        if self._has_pair(values):
            return self._parse_pair(record, values)
        if any(
            normalize_field_name(name) in values
            for name in (*self.text_fields, *_CHAT_FIELDS, "input_ids")
        ):
            return BLANK_RECORD
        raise BadRecordError(self.describe_missing_fields(record))

    def _check_answers_in_text(self, values: dict[str, Any], text: str) -> None:
        """Raise unless `text`, which has precedence, contains the answer of any other field."""
        for name in (*_CHAT_FIELDS, normalize_field_name(self.completion_field)):
            value = _decode_messages(values.get(name))
            is_answer_field = (
                isinstance(value, list) if name in _CHAT_FIELDS else self._has_pair(values)
            )
            if is_answer_field and _extract_last_text(value) not in text:
                raise BadRecordError(
                    f"the field {name!r} has an answer that 'text' does not; name one of them in "
                    "data.ignore_fields to train on the other"
                )

    def _has_pair(self, values: dict[str, Any]) -> bool:
        """Return whether there is a completion and at least one of the prompt fields.

        An absent prompt field, such as Alpaca's optional `input`, counts as empty.
        """
        if normalize_field_name(self.completion_field) not in values:
            return False
        return any(normalize_field_name(name) in values for name in self.prompt_fields)

    def _parse_conversation(self, values: dict[str, Any], messages: list[Message]) -> Record:
        check_fields(values, self._chat_rules, messages)
        completion = _extract_last_text(values.get(normalize_field_name(self.completion_field)))
        contents = (extract_text(message.get("content")) for message in messages)
        if completion and not any(completion in content for content in contents):
            raise BadRecordError(
                f"the field {self.completion_field!r} has an answer that the messages do not; "
                "name the messages in data.prompt_field, or the field in data.ignore_fields"
            )
        context = itertools.takewhile(lambda message: message["role"] != "assistant", messages)
        if all(message["role"] != "user" for message in context):
            for name in self.prompt_fields:  # as beside `chosen` in a preference record
                prompt = _extract_last_text(values.get(normalize_field_name(name)))
                if prompt not in extract_text(messages):
                    raise BadRecordError(
                        f"the field {name!r} has a prompt that the messages do not; name the "
                        "messages in data.completion_field, or the field in data.ignore_fields"
                    )
        return self._build_chat(values, [], messages)

    def _parse_pair(self, record: dict[str, Any], values: dict[str, Any]) -> Record:
        """Parse a prompt and a completion, each of which is text or a list of messages."""
        self.usage["pair"] = True
        used_names = (*self.prompt_fields, self.completion_field, *_SYSTEM_FIELDS)
        used_values = [
            _decode_messages(values.get(normalize_field_name(name))) for name in used_names
        ]
        check_fields(values, self._pair_rules, used_values)
        prompt: list[Message] = []
        texts = []
        for name in self.prompt_fields:
            if normalize_field_name(name) not in values:
                continue
            self.usage[f"prompt_field {name}"] = True
            value = _decode_messages(record.get(name, values[normalize_field_name(name)]))
            if isinstance(value, list):
                prompt += parse_messages(value, name)
            elif (text := convert_to_text(value, name)).strip():
                texts.append(text)
        answer = record.get(
            self.completion_field, values[normalize_field_name(self.completion_field)]
        )
        if prompt:
            answer = _decode_messages(answer)
        is_pair = not prompt and not isinstance(answer, list)
        if texts:
            prompt.append({"role": "user", "content": "\n\n".join(texts)})
        if isinstance(answer, list):
            completion = parse_messages(answer, self.completion_field)
            prompt, completion = _remove_repeated_prompt(prompt, completion)
        else:
            content = convert_to_text(answer, self.completion_field)
            completion = [{"role": "assistant", "content": content}]
        return self._build_chat(values, prompt, completion, is_pair) if prompt else BLANK_RECORD

    def _build_chat(
        self,
        values: dict[str, Any],
        prompt: list[Message],
        completion: list[Message],
        is_pair: bool = False,
    ) -> Record:
        """Build a conversation whose targets are the answers in `completion` and `history`."""
        if not any(map(is_answer, completion)):
            check_roles(prompt + completion)
            return BLANK_RECORD
        context = {
            name: values[name]
            for name in _CHAT_CONTEXT_FIELDS
            if name in values and name not in self._selected_fields and not is_empty(values[name])
        }
        history = parse_history(context["history"]) if "history" in context else []
        # Each message, with whether it can be a target.
        turns = [(message, False) for message in prompt]
        turns += [(message, True) for message in completion]
        history_index = 1 if turns[0][0]["role"] == "system" else 0
        turns[history_index:history_index] = [(message, True) for message in history]
        for name in _SYSTEM_FIELDS:
            if not (system := convert_to_text(context.get(name), name)).strip():
                continue
            system_contents = [
                message["content"] for message, _ in turns if message["role"] == "system"
            ]
            if not system_contents:
                turns.insert(0, ({"role": "system", "content": system}, False))
            elif system.strip() not in extract_text(system_contents):
                raise BadRecordError(
                    f"the field {name!r} differs from the system message, and would be lost"
                )
        answer_indices = [
            index
            for index, (message, can_be_target) in enumerate(turns)
            if can_be_target and is_answer(message)
        ]
        variables = self._template_kwargs | _read_template_variables(context)
        return ChatRecord(
            [message for message, _ in turns], answer_indices, variables, is_pair and not history
        )

    def _parse_token_ids(self, values: dict[str, Any]) -> TokenRecord:
        columns: dict[str, list[int]] = {}
        for name in _TOKEN_FIELDS:
            if values.get(name) in (None, ""):
                continue
            column = columns[name] = decode_cell(values[name])
            is_mask = name not in ("input_ids", "labels")
            types = {int, bool, float} if is_mask else {int}
            if not isinstance(column, list) or not set(map(type, column)) <= types:
                raise BadRecordError(f"{name!r} must be a list of integers")
            if len(column) != len(columns["input_ids"]):
                raise BadRecordError(
                    f"{len(column)} {name} for {len(columns['input_ids'])} input_ids"
                )
            if is_mask and not set(column) <= {0, 1}:
                raise BadRecordError(f"{name!r} must have only 0 and 1")
        ids, labels = columns["input_ids"], columns.get("labels")
        for name in columns.keys() & TARGET_MASKS:
            pairs = zip(labels or ids, columns[name], strict=True)
            labels = [label if is_target else NO_TARGET for label, is_target in pairs]
        if "attention_mask" in columns:  # padding is neither an input nor a target
            ids = list(itertools.compress(ids, columns["attention_mask"]))
            if labels:
                labels = list(itertools.compress(labels, columns["attention_mask"]))
        for description, token_ids in (
            ("token id", ids),
            ("label", set(labels or ()) - {NO_TARGET}),
        ):
            for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
                if not 0 <= extreme < self.vocab_size:
                    raise BadRecordError(describe_invalid_id(description, extreme, self.vocab_size))
        return TokenRecord(ids, labels)


def describe_invalid_id(description: str, value: int, vocab_size: int) -> str:
    return f"{description} {value} is beyond the model's vocabulary of {vocab_size}"


def check_encodable(text: str) -> str:
    """Return `text`, or raise `BadRecordError` if it has an unpaired surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRecordError("the text has half of a \\u surrogate pair") from None
    return text


def _decode_messages(value: Any) -> Any:
    """Decode a list of messages that a table stores as text. Other values are unchanged."""
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        decoded = decode_cell(value)
        if isinstance(decoded, list) and decoded and all(map(is_message, decoded)):
            return decoded
    return value


def _remove_repeated_prompt(
    prompt: list[Message], completion: list[Message]
) -> tuple[list[Message], list[Message]]:
    """Split a `completion` that is the whole conversation, as `chosen` is in UltraFeedback."""
    has_system = bool(completion) and completion[0]["role"] == "system"
    for start in range(2 if has_system else 1):
        end = start + len(prompt)
        if prompt and completion[start:end] == prompt:
            return completion[:end], completion[end:]
    return prompt, completion


def _extract_last_text(value: Any) -> str:
    """Return the text of a prompt or completion, or of its last message."""
    value = _decode_messages(value)
    if isinstance(value, list) and value and is_message(value[-1]):
        value = value[-1].get("content") or value[-1].get("value")
    return extract_text(value).strip()


def _read_template_variables(context: dict[str, Any]) -> dict[str, Any]:
    kwargs = decode_cell(context.get("chat_template_kwargs", {}))
    if not isinstance(kwargs, dict):
        raise BadRecordError("'chat_template_kwargs' must be a JSON object")
    variables = {name: value for name, value in kwargs.items() if value is not None}
    tools = parse_tools(context.get("tools", []), "tools")
    tools += map(nest_function, parse_tools(context.get("functions", []), "functions"))
    if tools:
        variables["tools"] = tools
    if "documents" in context:
        documents = decode_cell(context["documents"])
        variables["documents"] = [
            document if isinstance(document, dict) else {"text": document}
            for document in (documents if isinstance(documents, list) else [documents])
        ]
    return variables
