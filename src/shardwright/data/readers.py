"""Streaming the records of data files in bounded memory."""

import bz2
import contextlib
import gzip
import io
import itertools
import json
import logging
import lzma
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, TextIO

from shardwright.data.columns import convert_rows, select_columns
from shardwright.data.delimited import read_rows
from shardwright.data.discovery import DataFile
from shardwright.data.errors import BadRecordError, TransientInputError, summarize_error
from shardwright.data.records import Record, RecordParser, TextRecord
from shardwright.data.sniffing import detect_kind
from shardwright.errors import InputError
from shardwright.settings.data import DataSettings

log = logging.getLogger(__name__)

# Part of the token store's revision. Increment it when the same file yields different records.
READER_VERSION = 1
MAX_RECORD_CHARACTERS = 1 << 28
_READ_CHARACTERS = 1 << 20  # the size of one read from a text file
_ARROW_KINDS = ("parquet", "arrow")
_PARSER_LIMIT_REASON = "nested too deeply or a number too long"
_WHITESPACE = re.compile(r"\s*")
_MULTILINE_OBJECT = re.compile(r"\{([^\r\n]*[\[{,])?[ \t]*[\r\n]")

# Pairs of a line or row number (0 if there is none) and an unparsed JSONL line, a mapping, a
# `TextRecord` or a `BadRecordError`.
RawRecords = Iterator[tuple[int, Any]]


class RecordReader:
    """Iterates over the records of `files`, as pairs of a location and a record.

    An unusable record is yielded as a `BadRecordError`, and an unreadable file raises `InputError`.
    To resume, pass the `file_index` and `record_count` of an earlier reader as `start`.
    """

    def __init__(
        self,
        files: Sequence[DataFile],
        data: DataSettings,
        vocab_size: int,
        start: Sequence[int] = (0, 0),
    ) -> None:
        self.files = files
        self.data = data
        self.parser = RecordParser(data, vocab_size)
        self.file_index, self.record_count = start  # the count is within the current file
        self._completed_bytes = sum(file.size for file in files[: self.file_index])
        self._get_file_offset: Callable[[], float] = lambda: 0

    @property
    def bytes_read(self) -> int:
        """An estimate of the stored (compressed) bytes consumed so far, in all files."""
        return self._completed_bytes + int(self._get_file_offset())

    def __iter__(self) -> Iterator[tuple[str, Record | BadRecordError]]:
        for file in self.files[self.file_index :]:
            unit = "row" if file.kind in _ARROW_KINDS else "line"
            raw_records = itertools.islice(self._read_raw_records(file), self.record_count, None)
            for number, raw_record in raw_records:
                self.record_count += 1
                location = f"{file.name}, {unit} {number}" if number else file.name
                try:
                    if isinstance(raw_record, str):
                        raw_record = _parse_json_line(raw_record)
                    if isinstance(raw_record, TextRecord | BadRecordError):
                        record: Record | BadRecordError = raw_record
                    else:
                        record = self.parser.parse_record(raw_record)
                except BadRecordError as error:
                    record = error
                yield location, record
            self.file_index += 1
            self.record_count = 0
            self._completed_bytes += file.size
            self._get_file_offset = lambda: 0

    def _read_raw_records(self, file: DataFile) -> RawRecords:
        with _open_decompressed(file) as (stored_stream, stream):
            self._get_file_offset = stored_stream.tell
            if file.kind in _ARROW_KINDS:
                yield from self._read_arrow_rows(stream, file)
                return
            text_stream, head = _decode_stream(stream)
            kind = self._choose_kind(file, head)
            if kind == "text":
                yield from _read_text_documents(text_stream, file, self.data.separator)
            elif kind in ("csv", "tsv"):
                lines = _read_table_lines(text_stream, file)
                yield from read_rows(
                    lines, lambda: _reread_lines(file), file.name, kind == "tsv", self.parser
                )
            elif head.lstrip().startswith("[") or _MULTILINE_OBJECT.match(head.lstrip()):
                yield from _JsonStreamParser(text_stream, file)
            else:
                for line_number, line in _read_lines(text_stream, file):
                    if not line.isspace():
                        yield line_number, line

    def _choose_kind(self, file: DataFile, head: str) -> str:
        """Return the format of `file`. That of a text file is detected from its `head`."""
        if file.kind != "text":
            return file.kind
        kind = detect_kind(file, head, self.parser)
        if kind == "unknown json" and not self.data.separator:
            raise InputError(
                f"{file.name}, line 1: the file has JSON lines; set data.field to the field with "
                "the text, or data.separator to train on the JSON itself"
            )
        if kind in ("text", "unknown json"):
            return "text"
        log.info(f"{file.name} holds records, and is read as {kind.upper()}.")
        return kind

    def _read_arrow_rows(self, stream: IO[bytes], file: DataFile) -> RawRecords:
        import pyarrow.ipc
        import pyarrow.parquet

        row_number = 0
        if file.kind == "parquet":
            table = pyarrow.parquet.ParquetFile(
                stream, buffer_size=_READ_CHARACTERS, pre_buffer=False
            )
            columns = select_columns(table.schema_arrow.names, self.parser, file.name)
            batches = table.iter_batches(64, columns=columns, use_threads=False)
            self._get_file_offset = lambda: file.size * row_number / max(table.metadata.num_rows, 1)
        else:
            # Arrow's file format is its stream format after 8 magic bytes.
            stream.seek(8 if stream.read(6) == b"ARROW1" else 0)
            batches = pyarrow.ipc.open_stream(stream)
            columns = select_columns(batches.schema.names, self.parser, file.name)
        for batch in batches:
            for row in convert_rows(batch.select(columns)):
                row_number += 1
                yield row_number, row


def is_plain_text(file: DataFile, data: DataSettings, vocab_size: int) -> bool:
    """Return whether a file of the kind `text` is read as text, and not as records."""
    with _open_decompressed(file) as (_, stream):
        _, head = _decode_stream(stream)
        kind = detect_kind(file, head, RecordParser(data, vocab_size))
    return kind == "text" or (kind == "unknown json" and bool(data.separator))


@contextlib.contextmanager
def _open_decompressed(file: DataFile) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yield the stored stream and the decompressed stream. Read errors become `InputError`."""
    try:
        with (
            file.open() as stored_stream,
            _decompress_stream(stored_stream, file.compression) as stream,
        ):
            yield stored_stream, stream
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each format and file system has its own exception types
        error_type = TransientInputError if file.filesystem else InputError
        raise error_type(f"cannot read {file.name}: {summarize_error(error)}") from None


def _decompress_stream(stream: IO[bytes], compression: str) -> Any:
    if not compression:
        return stream
    if compression in (".zst", ".zstd"):
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})
    return {".gz": gzip, ".xz": lzma, ".bz2": bz2}[compression].open(stream)


def _decode_stream(stream: Any) -> tuple[TextIO, str]:
    """Return a text stream, and its head: about the first 64 KiB, without leading blank lines."""
    buffered: Any = io.BufferedReader(stream, 1 << 16)
    head = buffered.peek().decode("utf-8-sig", "replace").lstrip("\ufeff \r\n")
    # Undecodable bytes pass through as surrogates, so that the error can name their line.
    return io.TextIOWrapper(buffered, "utf-8-sig", "surrogateescape"), head


def _find_encoding_error(text: str) -> tuple[int, str] | None:
    """If `text` was not decoded from UTF-8 text, return the 0-based line index and the reason."""
    try:
        text.encode()
        index, reason = text.find("\0"), "has a NUL, so it is binary or not UTF-8"
    except UnicodeEncodeError as error:
        index, reason = error.start, "not UTF-8 text; save the file as UTF-8"
    if index < 0:
        return None
    return text.count("\n", 0, index), reason


def _check_text(text: str, file: DataFile, first_line_number: int) -> str:
    """Return `text`, or raise `InputError` with the line that has an encoding error."""
    if encoding_error := _find_encoding_error(text):
        line_index, reason = encoding_error
        raise InputError(f"{file.name}, line {first_line_number + line_index}: {reason}")
    return text


def _make_length_error(file: DataFile, line_number: int) -> InputError:
    return InputError(
        f"{file.name}, line {line_number}: "
        f"longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"
    )


def _read_text_documents(text_stream: TextIO, file: DataFile, separator: str) -> RawRecords:
    """Yield the documents between occurrences of `separator`. A long one is yielded in parts."""
    line_number = 1
    pending = ""
    while block := text_stream.read(_READ_CHARACTERS):
        line_number += _check_text(block, file, line_number).count("\n")
        if separator:
            *final_parts, pending = (pending + block).split(separator)
            for part in final_parts:
                yield 0, TextRecord(part)
        else:
            pending = block
        # The last characters stay pending, because they could be the start of a separator.
        safe_length = max(0, len(pending) - len(separator))
        yield 0, TextRecord(pending[:safe_length], is_partial=True)
        pending = pending[safe_length:]
    yield 0, TextRecord(pending)


def _read_lines(text_stream: TextIO, file: DataFile) -> Iterator[tuple[int, str]]:
    lines = iter(lambda: text_stream.readline(MAX_RECORD_CHARACTERS + 1), "")
    for line_number, line in enumerate(lines, 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise _make_length_error(file, line_number)
        yield line_number, line


def _read_table_lines(text_stream: TextIO, file: DataFile) -> Iterator[str]:
    for line_number, line in _read_lines(text_stream, file):
        yield _check_text(line, file, line_number).lstrip("\ufeff")


def _reread_lines(file: DataFile) -> Iterator[str]:
    with _open_decompressed(file) as (_, stream):
        text_stream, _ = _decode_stream(stream)
        yield from _read_table_lines(text_stream, file)


def _parse_json_line(line: str) -> Any:
    if encoding_error := _find_encoding_error(line):
        raise BadRecordError(encoding_error[1])
    try:
        return json.loads(line.lstrip("\ufeff"))  # concatenated files keep their byte order marks
    except (ValueError, RecursionError) as error:
        column = getattr(error, "pos", 0)
        reason = getattr(error, "msg", _PARSER_LIMIT_REASON)
        excerpt = line[max(column - 15, 0) : column + 15].strip()
        raise BadRecordError(
            f"not valid JSON ({reason}) near {excerpt!r}; a JSON file "
            "has one object on each line, or one array of objects"
        ) from None


class _JsonStreamParser:
    """Iterates incrementally over the items of a JSON array, or over concatenated JSON values.

    Each item is paired with its line number. One that is not an object is replaced by None.
    """

    def __init__(self, text_stream: TextIO, file: DataFile) -> None:
        self._text_stream = text_stream
        self._file = file
        self._decode = json.JSONDecoder().raw_decode
        self._buffer = ""
        self._offset = 0  # of the first unconsumed character in the buffer
        self._line_number = 1  # of that character

    def __iter__(self) -> RawRecords:
        if self._peek_character() != "[":
            while self._peek_character():
                yield self._read_value()
            return
        expected = "["
        while (character := self._peek_character()) == expected:
            self._advance_to(self._offset + 1)
            expected = ","
            if self._peek_character() != "]":
                yield self._read_value()
        if character != "]":
            raise self._make_syntax_error("Expecting ',' or ']'", self._offset)
        self._offset += 1
        if self._peek_character():
            raise self._make_syntax_error("more follows the array", self._offset)

    def _read_value(self) -> tuple[int, dict[str, Any] | None]:
        while True:
            try:
                value, end = self._decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._buffer) - 16
                may_be_truncated = is_near_end or error.msg.startswith("Unterminated")
                distance = error.pos - self._offset  # refilling the buffer changes the offset
                if not (may_be_truncated and self._refill_buffer()):
                    raise self._make_syntax_error(error.msg, self._offset + distance) from None
            except (ValueError, RecursionError):
                raise self._make_syntax_error(_PARSER_LIMIT_REASON, self._offset) from None
            else:
                line_number = self._line_number
                if end - self._offset > MAX_RECORD_CHARACTERS:
                    raise _make_length_error(self._file, line_number)
                self._advance_to(end)
                return line_number, value if isinstance(value, dict) else None

    def _peek_character(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end of the file."""
        while True:
            whitespace = _WHITESPACE.match(self._buffer, self._offset)
            assert whitespace is not None
            self._advance_to(whitespace.end())
            if self._offset < len(self._buffer) or not self._refill_buffer():
                return self._buffer[self._offset : self._offset + 1]

    def _refill_buffer(self) -> bool:
        """Drop the consumed text and read more. Return False at the end of the file."""
        self._buffer = self._buffer[self._offset :]
        self._offset = 0
        length = len(self._buffer)
        if length > MAX_RECORD_CHARACTERS:
            raise _make_length_error(self._file, self._line_number)
        # Geometric growth keeps the repeated parsing of a long value linear in its length.
        growth = min(3 * length, MAX_RECORD_CHARACTERS + 1 - length)
        block = self._text_stream.read(max(_READ_CHARACTERS, growth))
        self._buffer += _check_text(block, self._file, self._line_number + self._buffer.count("\n"))
        return bool(block)

    def _advance_to(self, offset: int) -> None:
        self._line_number += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _make_syntax_error(self, reason: str, offset: int) -> InputError:
        self._advance_to(offset)
        return InputError(f"{self._file.name}, line {self._line_number}: not valid JSON ({reason})")
