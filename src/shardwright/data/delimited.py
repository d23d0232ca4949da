"""Reading CSV and TSV files, with detection of the header, the delimiter and the quoting."""

import collections
import csv
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardwright.data.columns import has_record_field, select_columns
from shardwright.data.errors import BadRecordError
from shardwright.data.records import RecordParser
from shardwright.errors import InputError

log = logging.getLogger(__name__)

MAX_CELL_CHARACTERS = 1 << 24
_MAX_TITLE_LINES = 30
_SAMPLE_ROW_COUNT = 20  # the rows that are inspected for a trailing delimiter
_EXCEL_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t ]*\n?', re.IGNORECASE)


class _Header(NamedTuple):
    line_number: int
    line: str
    delimiter: str


def read_rows(
    lines: Iterator[str],
    reread_lines: Callable[[], Iterator[str]],
    file_name: str,
    is_tsv: bool,
    parser: RecordParser,
) -> Iterator[tuple[int, dict[str, str] | BadRecordError]]:
    """Yield each row below the header, with its line number.

    `reread_lines` opens the file again, as only a whole TSV file shows whether it quotes cells.
    """
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    header = _find_header(lines, "\t,;|" if is_tsv else ",;\t|", file_name, parser)
    if header is None:
        return
    is_quoted = header.delimiter != "\t" or _uses_quoting(reread_lines(), header, file_name)
    # If the header has a space after its delimiters, such spaces are not part of any cell.
    skips_initial_space = any(
        name.startswith(" ") for name in _split_line(header.line, header.delimiter)[1:]
    )
    rows = _parse_rows(lines, header, is_quoted, skips_initial_space, file_name)
    _, names = next(rows)
    columns = select_columns(names, parser, f"{file_name}, line {header.line_number}")
    sample = list(itertools.islice(rows, _SAMPLE_ROW_COUNT))
    layout = _RowLayout(names, columns, header.delimiter, [row for _, row in sample])
    for line_number, row in itertools.chain(sample, rows):
        if row == names:  # concatenated files repeat the header
            continue
        if not (problem := layout.find_problem(row)):
            yield line_number, dict(zip(names, row, strict=False))
        elif any(map(str.strip, row)):
            yield line_number, BadRecordError(problem)


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter))


def _count_nonblank_cells(line: str, delimiter: str) -> int:
    return sum(bool(cell.strip()) for cell in _split_line(line, delimiter))


def _find_header(
    lines: Iterator[str], delimiters: str, file_name: str, parser: RecordParser
) -> _Header | None:
    """Consume `lines` up to the first that names a record field. Return None for a blank file."""

    def score_delimiter(line: str, delimiter: str) -> tuple[bool, int]:
        names = _split_line(line, delimiter)
        return has_record_field(names, parser), len(names)

    preceding: list[_Header] = []
    hint = ""
    for line_number, line in enumerate(lines, 1):
        if not line.strip(',;\t" \n'):
            continue
        if declared := _EXCEL_DELIMITER.fullmatch(line):
            delimiters = declared[1]
            continue
        delimiter = max(delimiters, key=functools.partial(score_delimiter, line))
        candidate = _Header(line_number, line, delimiter)
        if has_record_field(_split_line(line, delimiter), parser):
            if not _is_title(preceding, candidate):
                hint = f"; if line {line_number} is the header, delete the lines above it"
                break
            if preceding:
                log.info(f"{file_name}: skipped the title above the header in line {line_number}.")
            return candidate
        preceding.append(candidate)
        if len(preceding) > _MAX_TITLE_LINES:
            break
    if not preceding:
        return None
    rows = [_split_line(earlier.line, earlier.delimiter) for earlier in preceding]
    widths = [len(cells) for cells in rows]
    index = widths.index(collections.Counter(widths).most_common(1)[0][0])
    location = f"{file_name}, line {preceding[index].line_number}"
    raise InputError(f"{location}: {parser.describe_missing_fields(rows[index])}{hint}")


def _is_title(preceding: list[_Header], header: _Header) -> bool:
    """Return whether the `preceding` lines are a title above `header`.

    If they are not, `header` may be a data row that has a field's name as a value.
    """
    lines = [earlier.line for earlier in preceding if not earlier.line.startswith("#")]
    name_count = _count_nonblank_cells(header.line, header.delimiter)
    if all(_count_nonblank_cells(line, header.delimiter) < name_count for line in lines):
        return True
    follows_blank_line = preceding[-1].line_number < header.line_number - 1
    return follows_blank_line and len(lines) <= 3


def _parse_rows(
    lines: Iterator[str],
    header: _Header,
    is_quoted: bool,
    skips_initial_space: bool,
    file_name: str,
) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and then each row, with the number of its first line."""
    reader = csv.reader(
        itertools.chain([header.line], lines),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=skips_initial_space,
        strict=True,
    )
    line_number = header.line_number
    try:
        for row in reader:
            yield line_number, row
            line_number = header.line_number + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{file_name}, line {line_number}: not valid CSV ({error}); a cell that starts with a "
            "quote must end with one, and have those inside it doubled"
        ) from None


class _RowLayout:
    """Detects rows whose cells have shifted, as after a delimiter in text that is not quoted."""

    def __init__(
        self, names: list[str], columns: list[str], delimiter: str, sample: list[list[str]]
    ) -> None:
        self._delimiter = delimiter
        self._header_width = len(names)
        self._named_width = max(number for number, name in enumerate(names, 1) if name.strip())
        self._first_column = names.index(columns[0])
        widths = (len(row) for row in sample if len(row) >= self._named_width and any(row))
        self._usual_width = max(self._header_width, min(widths, default=0))

    def find_problem(self, row: list[str]) -> str | None:
        """Return the reason why `row` does not fit the header, or None if it does."""
        if len(row) < self._named_width:
            excerpt = self._delimiter.join(row)[:30]
            return f"only {len(row)} of the header's {self._named_width} cells, in {excerpt!r}"
        if len(row) > self._named_width and self._has_shifted(row):
            is_guessed = self._header_width == 1  # one name does not show the delimiter
            hint = ", or name the delimiter in a first line such as sep=;" if is_guessed else ""
            return (
                f"{len(row)} cells under a header of {self._named_width}; "
                f"quote text that has a {self._delimiter!r}{hint}"
            )
        if _has_merged_rows(row, self._delimiter):
            return (
                "a quote that starts a cell makes the next rows a part of it; "
                "quote that cell, and double the quotes inside it"
            )
        return None

    def _has_shifted(self, row: list[str]) -> bool:
        """Return whether the extra cells of `row` come from a shift, not trailing delimiters."""
        following = row[self._first_column + 1 :]
        return (
            any(row[self._header_width :])
            or (len(row) > self._usual_width and any(following))
            or any(cell.startswith(" ") and cell.strip() for cell in following)
        )


def _has_merged_rows(row: list[str], delimiter: str) -> bool:
    """Return whether `row` spans lines that each start with the next row number."""
    if not (row[0].isdecimal() and len(row[0]) < 20 and any("\n" in cell for cell in row)):
        return False
    lines = delimiter.join(row).split("\n")
    return all(
        line.startswith(f"{number}{delimiter}") for number, line in enumerate(lines, int(row[0]))
    )


def _uses_quoting(lines: Iterator[str], header: _Header, file_name: str) -> bool:
    """Return whether quotes in a TSV file enclose cells, as in spreadsheets, or are text.

    They are text only if every line is a whole row, and some quote does not enclose a cell.
    """
    tab_count = header.line.count("\t")
    if not tab_count or '"' in header.line:
        return True
    lines = itertools.islice(lines, header.line_number, None)
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    def is_whole_row(line: str) -> bool:
        return line.count("\t") == tab_count or line.isspace()

    reader = csv.reader(record_lines(), delimiter="\t", strict=True)
    ambiguous_line = 0
    try:
        for row in reader:
            if not all(map(is_whole_row, row_lines)):
                return True
            if len(row_lines) > 1:
                if _has_merged_rows(row, "\t"):
                    break
                if row[0] and all(line.startswith("\t") for line in row_lines[1:]):
                    return True  # indented text
                first_line = header.line_number + reader.line_num - len(row_lines) + 1
                ambiguous_line = ambiguous_line or first_line
            elif '"' in row_lines[0]:
                pairs = zip(row_lines[0].split("\t"), row, strict=False)
                if raw_cell := next((raw for raw, cell in pairs if '"' in cell), None):
                    if raw_cell.startswith('"'):
                        return True  # doubled quotes
                    break
            row_lines.clear()
        else:
            if ambiguous_line:
                raise InputError(
                    f"{file_name}, line {ambiguous_line}: a cell starts with a quote that is "
                    "closed on a later line, and these lines can be one row or several; save the "
                    "file with its header and cells quoted, or as JSONL"
                )
            return True
    except csv.Error:
        pass
    return not all(map(is_whole_row, itertools.chain(row_lines, lines)))
