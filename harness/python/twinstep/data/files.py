"""Finds a file's format by its first bytes, whatever its name, and hands it to a reader."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import BadInput, too_long, utf8
from .json_values import json_records
from .tables import table_records

#: The line on which each record begins, and its JSON.
Records = Iterator[tuple[int, bytes]]


@dataclass(frozen=True)
class Wanted:
    fields: list[str]  # in lower case; of other columns only the names matter
    longest: int  # record, in bytes


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(path.open("rb"), "zstd")


_COMPRESSED: dict[tuple[bytes, ...], tuple[str, Callable[[Path], Any]]] = {
    (b"\x1f\x8b",): ("gzip", gzip.open),
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): ("zstd", _open_zstd),  # the second is pzstd's
    (b"\xfd7zXZ\x00",): ("xz", lzma.open),
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): ("bzip2", bz2.open),
}
_JSON_AFTER_COMMENTS = re.compile(r"(?:[`#/][^\n]*\n\s*)+[\[{]")
_PARQUET = (b"PAR1\x15",)
_ARROW = (b"ARROW1\x00", b"\xff\xff\xff\xff")  # a file, and a stream as `datasets` saves


def _encoded(records: Iterator[tuple[int, str]], longest: int) -> Records:
    """Each reader gives up early on a long record, by its own measure. This is the exact one."""
    for line, text in records:
        encoded = utf8(text, line)
        if len(encoded) > longest:
            raise too_long(longest, line)
        yield line, encoded


@contextmanager
def open_records(path: Path, wanted: Wanted) -> Iterator[tuple[str, Records]]:
    """The format ("json", "table" or "arrow") and the records. Raises BadInput."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"PK\x03\x04"):
        raise BadInput("this is a zip file or a workbook; unpack it, or save it as CSV")
    if start.startswith(b"version https://git-lfs"):
        raise BadInput("this is a pointer of Git LFS, not the data; run git lfs pull")
    if start.startswith(_PARQUET + _ARROW):
        from .arrow_files import arrow_records

        rows = arrow_records(path, start.startswith(_PARQUET), set(wanted.fields), wanted.longest)
        yield "arrow", _encoded(rows, wanted.longest)
        return

    kinds = (kind for magic, kind in _COMPRESSED.items() if start.startswith(magic))
    name, unpack = next(kinds, ("text", lambda plain: plain.open("rb")))

    def open_text() -> io.TextIOWrapper:
        return io.TextIOWrapper(unpack(path), "utf-8-sig", "surrogateescape", newline="")

    try:
        with open_text() as text:
            head = text.read(1 << 16).lstrip(" \t\r\n")
        if _JSON_AFTER_COMMENTS.match(head):
            raise BadInput("a comment or a code fence stands before the JSON; remove it")
        with open_text() as text:
            if head.startswith(("{", "[")):
                yield "json", _encoded(json_records(text, wanted.longest), wanted.longest)
            else:
                rows = table_records(text, set(wanted.fields), wanted.longest)
                yield "table", _encoded(rows, wanted.longest)
    except ConnectionError:
        raise
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise BadInput(f"the {name} file is damaged or cut off ({error}); copy it again") from error
