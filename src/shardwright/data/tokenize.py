"""Converting records to batches of token ids, in parallel and in bounded memory."""

import array
import functools
import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shardwright.data.chat.conversation import ChatTemplateSet, RenderedChat, render_conversation
from shardwright.data.errors import BadRecordError
from shardwright.data.readers import RecordReader
from shardwright.data.records import (
    NESTING_ERROR_MESSAGE,
    NO_TARGET,
    ChatRecord,
    Record,
    TextRecord,
    TokenRecord,
    describe_invalid_id,
)
from shardwright.data.tokenizer import CONTEXT_CHARACTERS, TextEncoder, Tokenizer
from shardwright.errors import InputError

log = logging.getLogger(__name__)

PIECE_CHARACTERS = 1 << 14  # a longer text is encoded in pieces of about this size
_BATCH_CHARACTERS = 1 << 21  # the approximate size of one batch
_ITEM_OVERHEAD_CHARACTERS = 32  # added for each item, which bounds a batch of very short records


@dataclass
class TokenizationState:
    """The state from which tokenization can resume after a record.

    The field names are keys of `progress.json` and `store.json`, so they must not change.
    """

    position: tuple[int, int] = (0, 0)  # the reader's `file_index` and `record_count`
    text: str = ""  # the part of the current document that is not in a piece yet
    repeated: int = 0  # the tokens at the start of `text` that the previous piece also has
    first: bool = True  # whether `text` starts its document
    whole: bool | None = None  # whether the documents are conversations; None before the first
    blank: int = 0  # the number of records without text or an answer
    bad: int = 0  # the number of bad records that were skipped
    first_bad: str = ""  # the location and error of the first of those
    dropped_reasoning: int = 0  # the number of earlier turns whose reasoning the template omits
    unterminated: int = 0  # the number of conversations whose last answer has no stop token
    used: dict[str, bool] = field(default_factory=dict)  # see `RecordParser.usage`


class TokenizedBatch(NamedTuple):
    """Consecutive tokens of the data. A document can span several batches."""

    ids: np.ndarray  # [tokens]
    labels: np.ndarray | None  # [tokens], or None if they equal `ids`
    document_ends: np.ndarray  # the offsets in `ids` at which documents end
    has_target: bool
    bytes_read: int  # in total, from the input files
    state: TokenizationState | None  # None if the batch ends in the middle of a record


class _TextPiece(NamedTuple):
    """A part of a document that can be encoded independently."""

    text: str
    overlap_token_count: int  # the leading tokens that are context from the previous piece
    is_first: bool
    is_last: bool


_Item = _TextPiece | RenderedChat | TokenRecord
_PendingItems = list[tuple[str, _Item]]  # each item with the location of its record


class BatchTokenizer:
    """Iterates over the tokens of the records of `reader`, in batches of similar size.

    Long texts are split into pieces, and short ones are grouped. `state` is updated in place.
    """

    def __init__(
        self, reader: RecordReader, tokenizer: Tokenizer | None, state: TokenizationState
    ) -> None:
        self.reader = reader
        self.tokenizer = tokenizer
        self.state = state
        reader.parser.usage = state.used

    @functools.cached_property
    def encoder(self) -> TextEncoder:
        assert self.tokenizer
        return self.tokenizer.load_encoder()

    @functools.cached_property
    def templates(self) -> ChatTemplateSet | None:
        if self.reader.data.chat_template == "none" or not self.encoder.hf_tokenizer.chat_template:
            return None
        return ChatTemplateSet(self.encoder)

    def __iter__(self) -> Iterator[TokenizedBatch]:
        """While the tokenizer's threads encode one batch, this thread reads and writes others."""
        with ThreadPoolExecutor(1) as executor:
            in_flight = None
            for items, bytes_read, state in self._collect_batches():
                previous = in_flight
                in_flight = items, executor.submit(self._encode_items, items), bytes_read, state
                if previous:
                    yield self._assemble_batch(*previous)
            if in_flight:
                yield self._assemble_batch(*in_flight)

    def _collect_batches(self) -> Iterator[tuple[_PendingItems, int, TokenizationState | None]]:
        """Yield the items of each batch, with its `bytes_read` and `state`."""
        reader, state = self.reader, self.state
        items: _PendingItems = []
        batch_size = 0
        for location, record in reader:
            try:
                for item in self._convert_record(location, record):
                    if batch_size > 2 * _BATCH_CHARACTERS:
                        yield items, reader.bytes_read, None
                        items = []
                        batch_size = 0
                    items.append((location, item))
                    item_size = len(item.ids if isinstance(item, TokenRecord) else item.text)
                    batch_size += _ITEM_OVERHEAD_CHARACTERS + item_size
            except BadRecordError as error:
                if reader.data.bad_records == "stop":
                    raise InputError(f"{location}: {error}") from None
                state.bad += 1
                state.first_bad = state.first_bad or f"{location}: {error}"
            if batch_size > _BATCH_CHARACTERS:
                state.position = reader.file_index, reader.record_count
                yield items, reader.bytes_read, replace(state)
                items = []
                batch_size = 0
        for name in reader.parser.find_absent_prompt_fields():
            log.warning(f"data.prompt_field names {name!r}, and no record has that field.")
        state.position = reader.file_index, reader.record_count
        yield items, reader.bytes_read, state

    def _convert_record(self, location: str, record: Record | BadRecordError) -> Iterator[_Item]:
        """Yield the items to encode for `record`. A blank record is counted and has none."""
        state = self.state
        if isinstance(record, BadRecordError):
            raise record
        if isinstance(record, TextRecord):
            if state.text:
                record = TextRecord(state.text + record.text, record.is_partial)
            is_short = len(record.text) <= 2 * PIECE_CHARACTERS
            is_blank = state.first and is_short and not record.text.strip()
        elif isinstance(record, TokenRecord):
            is_blank = not record.ids
        else:
            is_blank = not record.messages
        if is_blank:
            if isinstance(record, TextRecord) and record.is_partial:
                state.text = record.text  # the rest of the document may have text
            else:
                state.text = ""
                state.blank += 1
            return

        is_conversation = isinstance(record, ChatRecord)
        if state.whole is not None and state.whole != is_conversation:
            raise InputError(
                f"{location}: conversations and plain documents are packed in different ways; "
                "make them separate entries of data.train, with data.weights"
            )
        if self.tokenizer is None and not isinstance(record, TokenRecord):
            raise InputError(
                f"{location}: text needs a tokenizer and the model has none; "
                "set data.tokenizer to a hub name, a directory, or bytes"
            )
        if isinstance(record, TextRecord):
            yield from self._split_text(record)
        elif isinstance(record, ChatRecord):
            try:
                rendered = render_conversation(record, self.templates)
            except RecursionError:
                raise BadRecordError(NESTING_ERROR_MESSAGE) from None
            state.dropped_reasoning += rendered.dropped_reasoning_count
            state.unterminated += int(rendered.is_unterminated)
            yield rendered
        else:
            yield record
        state.whole = is_conversation

    def _split_text(self, record: TextRecord) -> Iterator[_TextPiece]:
        """Yield the pieces of `record`. The tail of a partial record stays in `state.text`."""
        state, encoder, text = self.state, self.encoder, record.text
        start = 0
        end = PIECE_CHARACTERS
        while end + PIECE_CHARACTERS < len(text):
            if split_point := encoder.find_split_point(text, end):
                end, overlap_token_count = split_point
                yield _TextPiece(text[start:end], state.repeated, state.first, is_last=False)
                start = end - CONTEXT_CHARACTERS
                state.repeated = overlap_token_count
                state.first = False
            end += PIECE_CHARACTERS
        state.text = text[start:]
        if record.is_partial:
            return
        if state.first and not state.text.strip():
            state.blank += 1
        else:
            yield _TextPiece(state.text, state.repeated, state.first, True)
        state.text = ""
        state.repeated = 0
        state.first = True

    def _encode_items(self, items: _PendingItems) -> list[Any]:
        """Return an encoding for each item that is not tokenized already."""
        texts = [item.text for _, item in items if not isinstance(item, TokenRecord)]
        if not texts:
            return []
        # Conversations need character offsets, and are never mixed with other items.
        _, first_item = items[0]
        return self.encoder.encode_batch(texts, with_offsets=isinstance(first_item, RenderedChat))

    def _assemble_batch(
        self,
        items: _PendingItems,
        encoding_future: Future[list[Any]],
        bytes_read: int,
        state: TokenizationState | None,
    ) -> TokenizedBatch:
        encodings = iter(encoding_future.result())
        id_buffer = array.array("Q")  # much smaller than a list of Python integers
        item_ends = []
        document_ends = []
        explicit_labels = []  # pairs of an offset in the batch and the labels from there
        has_target = False
        for _, item in items:
            start = len(id_buffer)
            if isinstance(item, _TextPiece):
                ids = self._add_special_tokens(item, next(encodings).ids)
                item_labels = None
            elif isinstance(item, TokenRecord):
                ids, item_labels = item
            else:
                ids, item_labels = self._label_conversation(item, next(encodings))
            id_buffer.fromlist(ids)
            if item_labels is None:
                has_target = has_target or len(ids) > 1
            else:
                explicit_labels.append((start, item_labels))
                has_target = has_target or any(label != NO_TARGET for label in item_labels[1:])
            item_ends.append(len(id_buffer))
            if not isinstance(item, _TextPiece) or item.is_last:
                document_ends.append(len(id_buffer))

        tokens = np.frombuffer(id_buffer, np.int64)
        vocab_size = self.reader.parser.vocab_size
        if tokens.max(initial=0) >= vocab_size:
            index = int(np.argmax(tokens >= vocab_size))
            location, _ = items[np.searchsorted(item_ends, index, "right")]
            reason = describe_invalid_id("token id", int(tokens[index]), vocab_size)
            raise InputError(f"{location}: {reason}")
        labels = None
        if explicit_labels:
            labels = tokens.copy()
            for start, item_labels in explicit_labels:
                labels[start : start + len(item_labels)] = item_labels
        ends = np.array(document_ends, np.int64)
        return TokenizedBatch(tokens, labels, ends, has_target, bytes_read, state)

    def _add_special_tokens(self, piece: _TextPiece, ids: list[int]) -> list[int]:
        """Remove the overlap from `ids` in place, and add BOS and EOS at the document's ends."""
        ids[: piece.overlap_token_count] = self.encoder.prefix_ids if piece.is_first else []
        if piece.is_last:
            ids.append(self.encoder.eos_id)
        return ids

    def _label_conversation(self, rendered: RenderedChat, encoding: Any) -> TokenRecord:
        """Return the ids and labels. A token is a target if it overlaps a target span."""
        ids = encoding.ids
        token_starts, token_ends = np.array(encoding.offsets).reshape(-1, 2).T.copy()
        labels = [NO_TARGET] * len(ids)
        for span_start, span_end in rendered.target_spans:
            first_token = np.searchsorted(token_ends, span_start, "right")
            end_token = np.searchsorted(token_starts, span_end)
            labels[first_token:end_token] = ids[first_token:end_token]
        if not rendered.needs_special_tokens:
            return TokenRecord(ids, labels)
        prefix, suffix = self.encoder.prefix_ids, [self.encoder.eos_id]
        return TokenRecord(prefix + ids + suffix, [NO_TARGET] * len(prefix) + labels + suffix)
