"""Parquet and Arrow files, a batch of rows at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow

from .errors import BadInput
from .tables import Columns

_ROWS = 256


def _batches(file: BinaryIO, parquet: bool) -> Iterator[Any]:
    if parquet:
        from pyarrow.parquet import ParquetFile

        # Unbuffered, Arrow would hold a row group, which may be the whole file.
        reader = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from reader.iter_batches(_ROWS, use_threads=False)
        return
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    if is_file:
        reader = pyarrow.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(file)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(each) for each in value]
    return value


def _described(value: Any) -> dict[str, str]:
    """What JSON lacks, such as bytes or a date, must not pass for text."""
    return {"type": type(value).__name__}


def arrow_records(path: Path, parquet: bool, fields: list[str]) -> Iterator[tuple[int, str]]:
    """Each row's number, from 1, and its JSON."""
    number = 0
    try:
        with path.open("rb") as file:
            for batch in _batches(file, parquet):
                columns = Columns(batch.schema.names, set(fields))
                for first in range(0, batch.num_rows, _ROWS):
                    part = batch.slice(first, _ROWS)
                    cells = {i: part.column(i).to_pylist() for i in columns.wanted.values()}
                    for row in range(part.num_rows):
                        number += 1
                        record = columns.record({i: _without_nulls(cells[i][row]) for i in cells})
                        yield number, json.dumps(record, ensure_ascii=False, default=_described)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        kind = "Parquet" if parquet else "Arrow"
        raise BadInput(f"the {kind} file is damaged or cut off ({error}); copy it again") from error
