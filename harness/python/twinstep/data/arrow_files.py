"""Parquet and Arrow files, a batch of rows at a time."""

import json
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from .errors import BadInput, too_long
from .tables import Columns

_ROWS = 256
_HEADER_BYTES = 1 << 16


def _parquet_batches(
    file: BinaryIO, fields: set[str], longest: int
) -> Iterator[pyarrow.RecordBatch]:
    # Unbuffered, Arrow would hold a row group, which may be the whole file.
    reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    names = Columns(reader.schema_arrow.names, fields).wanted
    rows_before = 0
    for index in range(reader.num_row_groups):
        group = reader.metadata.row_group(index)
        chunks = map(group.column, range(group.num_columns))
        wanted = [chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in names]
        size = sum(chunk.total_uncompressed_size for chunk in wanted)
        # Where the sizes show a long record, it need not be unpacked. Headers count towards them.
        if size - _HEADER_BYTES > longest * group.num_rows:
            raise BadInput(
                f"a record of rows {rows_before + 1} to {rows_before + group.num_rows} is longer "
                f"than {longest >> 20} MiB; split it"
            )
        rows = min(_ROWS, max(1, longest * group.num_rows // max(size, 1)))
        yield from reader.iter_batches(rows, row_groups=[index], use_threads=False)
        rows_before += group.num_rows


def _arrow_batches(file: BinaryIO) -> Iterator[pyarrow.RecordBatch]:
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    if is_file:
        reader = pyarrow.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(file)


def _size(value: pyarrow.Scalar) -> int:
    """In bytes. An array's `nbytes` may count text that it shares with other rows."""
    if not value.is_valid:
        return 0
    if isinstance(value, pyarrow.DictionaryScalar):
        return _size(value.value)
    if isinstance(value, pyarrow.BinaryScalar):
        return int(value.as_buffer().size)
    if isinstance(value, pyarrow.StructScalar):
        return sum(map(_size, value.values()))
    if not isinstance(value, pyarrow.ListScalar):
        return 1
    if pyarrow.types.is_primitive(value.values.type):
        return int(value.values.nbytes)
    return sum(map(_size, value.values))


def _require_short_rows(arrays: list[pyarrow.Array], first_row: int, longest: int) -> None:
    """Before they become Python's objects, which take many times the memory."""
    if sum(array.nbytes for array in arrays) <= longest:
        return
    for row, values in enumerate(zip(*arrays, strict=True), first_row):
        if sum(map(_size, values)) > longest:
            raise too_long(longest, row)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(each) for each in value]
    return value


def _described(value: Any) -> float | dict[str, str]:
    """What JSON lacks, such as bytes or a date, must not pass for text."""
    return float(value) if isinstance(value, Decimal) else {"type": type(value).__name__}


def arrow_records(
    path: Path, parquet: bool, fields: set[str], longest: int
) -> Iterator[tuple[int, str]]:
    """Each row's number, from 1, and its JSON."""
    number = 0
    try:
        with path.open("rb") as file:
            batches = _parquet_batches(file, fields, longest) if parquet else _arrow_batches(file)
            for batch in batches:
                columns = Columns(batch.schema.names, fields)
                for first in range(0, batch.num_rows, _ROWS):
                    part = batch.slice(first, _ROWS)
                    arrays = {i: part.column(i) for i in columns.wanted.values()}
                    _require_short_rows(list(arrays.values()), number + 1, longest)
                    cells = {i: array.to_pylist() for i, array in arrays.items()}
                    for row in range(part.num_rows):
                        number += 1
                        record = columns.record({i: _without_nulls(cells[i][row]) for i in cells})
                        yield number, json.dumps(record, ensure_ascii=False, default=_described)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        kind = "Parquet" if parquet else "Arrow"
        raise BadInput(f"the {kind} file is damaged or cut off ({error}); copy it again") from error
