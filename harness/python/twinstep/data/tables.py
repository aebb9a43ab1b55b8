"""CSV and TSV files: finds the header and the separator, and leaves the rest to `csv`."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, TextIO

from .errors import BadInput, too_long, utf8

_SEPARATORS = ",;\t|"
_LINES_SEARCHED = 20  # for the header
_NAMES_LISTED = 24


class Columns:
    """Of the columns that the program has no use for, it gets a few names, for its messages."""

    def __init__(self, names: Sequence[str], fields: set[str], line: int | None = None) -> None:
        self.wanted: dict[str, int] = {}
        others = []
        for i, name in enumerate(names):
            if name in self.wanted:
                raise BadInput(f"two columns are called {name}; rename one", line)
            if _lower(name) in fields:
                self.wanted[name] = i
            elif name:  # pandas' index has none
                others.append(name.encode(errors="replace").decode())
        self._others = dict.fromkeys(others[:_NAMES_LISTED], 0)

    def record(self, cells: Sequence[Any] | Mapping[int, Any]) -> dict[str, Any]:
        return {name: cells[i] for name, i in self.wanted.items()} | self._others


def _lower(name: str) -> str:
    """ASCII letters only, as in the program."""
    return name.encode(errors="replace").lower().decode()


def _is_blank(cells: Iterable[str]) -> bool:
    return not any(cell.strip(" \t") for cell in cells)


def _known(line: str, separator: str, fields: set[str]) -> int:
    return sum(_lower(name.strip(' "\r\n')) in fields for name in line.split(separator))


def _separator(line: str, fields: set[str]) -> str:
    """The one that gives known names, or else the commonest."""
    return max(_SEPARATORS, key=lambda each: (_known(line, each, fields), line.count(each)))


def _find_header(lines: list[str], fields: set[str], separator: str | None) -> tuple[int, str]:
    """Its index among the first lines, and the separator. A title may stand above it."""
    filled = [i for i, line in enumerate(lines) if line.strip(_SEPARATORS + ' "\r\n')] or [0]
    separators = {i: separator or _separator(lines[i], fields) for i in filled}
    known = {i: _known(lines[i], separators[i], fields) for i in filled}
    header = next((i for i in filled if known[i]), filled[0])
    if any(line.count('"') % 2 for line in lines[:header]):  # a name with a line break
        return filled[0], separators[header]
    # With one known name, it may as well be a row of a file that has no header.
    if header != filled[0] and known[header] == 1:
        raise BadInput(
            f"the header seems to be on line {header + 1}; remove the title above it, or add a "
            "header",
            filled[0] + 1,
        )
    return header, separators[header]


def _could_be_rows(source: bytearray, width: int) -> bool:
    """Many TSV files have no quoting. In those, a quotation mark at the start of one cell and one
    at the end of a later cell would join the rows between them."""
    rows = [line.split(b"\t") for line in source.splitlines() if line.strip()]
    whole = all(len(row) == width and row[0].strip() for row in rows)
    return len(rows) > 1 and whole and b'""' not in source


def _rows(
    lines: Iterable[str], first_line: int, separator: str, longest: int
) -> Iterator[tuple[int, list[str], bytearray]]:
    """Of each row that is not blank: its first line's number, its cells, and its source."""
    source = bytearray()
    lines_before = first_line - 1

    def feed() -> Iterator[str]:
        for line in lines:
            source.extend(line.encode(errors="surrogateescape"))
            if len(source) > longest:
                raise too_long(longest, first_line)
            yield line

    csv.field_size_limit(longest)
    reader = csv.reader(feed(), delimiter=separator, strict=True)
    try:
        for cells in reader:
            if not _is_blank(cells):
                yield first_line, cells, source
            first_line = lines_before + reader.line_num + 1
            source.clear()
    except csv.Error as error:
        reason = str(error)
        if "end of data" in reason:
            reason = "a quote is never closed; close it"
        elif "expected after" in reason:
            reason = (
                "text follows a closing quote; put the whole cell in quotes, and double those "
                "inside it"
            )
        raise BadInput(reason, first_line) from None


def _lines(file: TextIO, longest: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(longest + 2), ""), 1):
        if len(line) > longest + 1:
            raise too_long(longest, number)
        yield line


def table_records(file: TextIO, fields: set[str], longest: int) -> Iterator[tuple[int, str]]:
    """Each row's first line, and its JSON. Cells stay text."""
    lines = _lines(file, longest)
    head = list(islice(lines, _LINES_SEARCHED)) or [""]
    stated = None
    if head[0].startswith("sep=") and head[0][4:5].strip('"\r\n\0'):  # as Excel may begin
        stated, head[0] = head[0][4], ""
    start, separator = _find_header(head, fields, stated)
    rows = _rows(chain(head[start:], lines), start + 1, separator, longest)

    line, header, _ = next(rows, (1, [], []))
    header = [name.strip(" ") for name in header]
    columns = Columns(header, fields, line)
    if not columns.wanted:
        utf8("".join(header), line)
    named = max((i + 1 for i, name in enumerate(header) if name), default=0)
    for line, cells, source in rows:
        if len(cells) < named or not _is_blank(cells[len(header) :]):
            raise BadInput(
                f"the row has {len(cells)} cells, and the header {len(header)}; put a cell that "
                "holds a separator or a line break in quotes, and write numbers without "
                "thousands separators",
                line,
            )
        if separator == "\t" and _could_be_rows(source, len(header)):
            last_line = line + len(source.splitlines()) - 1
            raise BadInput(
                f"the quotation mark here is closed on line {last_line}, so those "
                "lines are one row, or else several if it is part of the text; save the file as "
                "CSV or JSONL, or put such a cell in quotes and double the marks inside it",
                line,
            )
        # Windows writes every line break as CRLF, those inside a cell too.
        cells = [cell.replace("\r\n", "\n") for cell in cells]
        yield line, json.dumps(columns.record(cells), ensure_ascii=False)
