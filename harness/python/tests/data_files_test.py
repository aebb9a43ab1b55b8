"""Each way of saving records gives the same ones, or a message that names the cause."""

import bz2
import gzip
import json
import lzma
import tracemalloc
from decimal import Decimal

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from twinstep.data import json_values
from twinstep.data.errors import BadInput
from twinstep.data.files import Wanted, open_records

CLEAN = [{"q": 'a,"b"}\n\\', "a": "中;\t"}, {"q": "", "a": "007"}]
LINES = "".join(json.dumps(each) + "\n" for each in CLEAN)
CSV = 'q,a\n"a,""b""}\n\\",中;\t\n,007'
FORMS = {
    "lines": LINES,
    "array": json.dumps(CLEAN),
    "indented": "\ufeff\r\n" + json.dumps(CLEAN, indent=2).replace("\n", "\r\n"),
    "objects": "\n".join(json.dumps(each, indent=2) for each in CLEAN),
    "csv": CSV,
    "excel": '\ufeffq;a\r\n"a,""b""}\r\n\\";"中;\t"\r\n;\r\n;007\r\n',
    "stated": 'sep=|\nq|a\n"a,""b""}\n\\"|中;\t\n|007',
    "pandas": '\tq\ta\n0\t"a,""b""}\n\\"\t"中;\t"\n1\t\t007\n',
    "titled": "Questions, by date;;\n,\n" + CSV,
    "spaced": "\n q , a ,\n" + CSV.split("\n", 1)[1] + ", \n\n",
}
PACKERS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "xz": lzma.compress,
    "bzip2": bz2.compress,
    "zstd": lambda text: pyarrow.compress(text, "zstd", asbytes=True),
}


@pytest.fixture
def read(tmp_path):
    def records(contents=None, longest=1 << 20):
        if contents is not None:
            (tmp_path / "data").write_bytes(contents)
        with open_records(tmp_path / "data", Wanted(["q", "a"], longest)) as (_, found):
            return [json.loads(text) for _, text in found]

    return records


@pytest.mark.parametrize("packer", PACKERS)
def test_every_form_gives_the_same_records(read, packer, monkeypatch):
    monkeypatch.setattr(json_values, "BLOCK", 3)  # so that blocks end everywhere
    for name, form in FORMS.items():
        assert read(PACKERS[packer](form.encode())) == CLEAN, name


@pytest.mark.parametrize("packer", sorted(PACKERS.keys() - {"plain"}))
def test_compressed_files_may_be_joined_but_not_cut(read, packer):
    packed = PACKERS[packer](LINES.encode())
    assert read(packed * 2) == CLEAN * 2
    with pytest.raises(BadInput, match=f"the {packer} file is damaged or cut off"):
        read(packed[:-6])


def write_stream(table, path):
    with pyarrow.ipc.new_stream(path, table.schema) as stream:
        stream.write(table)


@pytest.mark.parametrize(
    "write", [pyarrow.parquet.write_table, pyarrow.feather.write_feather, write_stream]
)
def test_arrow_files(read, tmp_path, write):
    path = tmp_path / "data"
    write(pyarrow.Table.from_pylist(CLEAN * 300), path)
    assert read() == CLEAN * 300
    with pytest.raises(BadInput, match="damaged or cut off"):
        read(path.read_bytes()[:-40])

    write(pyarrow.table({"q": [[{"x": 1}, {"y": 2}]], "a": [b"text?"], "day": [b"\xff"]}), path)
    assert read() == [{"q": [{"x": 1}, {"y": 2}], "a": {"type": "bytes"}, "day": 0}]


def test_a_decimal_is_a_number(read, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"a": [Decimal("0.0")]}), tmp_path / "data")
    assert read() == [{"a": 0}]


LIMIT = 1 << 18
#: Each holds a short record, and then one of about `size` bytes.
LONG_RECORDS = {
    "array": lambda size: json.dumps([{}, {"q": "}" * size}]),
    "wide letters": lambda size: json.dumps([{}, {"q": "中" * (size // 3)}], ensure_ascii=False),
    "numbers": lambda size: json.dumps([{}, {"q": [10] * (size // 4)}]),
    "objects": lambda size: "{}" + json.dumps({"q": '"' * (size // 2)}, indent=1),
    "csv": lambda size: "q\n1\n" + "中" * (size // 3),
    "cells": lambda size: (
        "q,a\n1,2\n" + ",".join(['"' + ("x" * 62 + "\n") * (size // 128) + '"'] * 2)
    ),
}


@pytest.mark.parametrize("packer", ["plain", "gzip"])
@pytest.mark.parametrize("form", LONG_RECORDS)
def test_a_long_record_is_refused_before_it_is_held(read, tmp_path, monkeypatch, form, packer):
    def save(size):
        (tmp_path / "data").write_bytes(PACKERS[packer](LONG_RECORDS[form](size).encode()))

    monkeypatch.setattr(json_values, "BLOCK", 1 << 14)
    save(LIMIT - 100)
    assert len(read(longest=LIMIT)) == 2
    save(LIMIT + 100)
    with pytest.raises(BadInput, match="the record is longer"):
        read(longest=LIMIT)

    save(16 * LIMIT)
    assert peak_bytes_to_refuse(read) < 10 * LIMIT


def peak_bytes_to_refuse(read):
    """Of Python's own memory."""
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match="is longer than"):
            read(longest=LIMIT)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("write", [pyarrow.parquet.write_table, pyarrow.feather.write_feather])
@pytest.mark.parametrize(
    "cell", [lambda size: "x" * size, lambda size: [{"x": "x" * size}], lambda size: [1] * size]
)
def test_a_long_row_of_arrow_is_refused_before_it_is_converted(read, tmp_path, write, cell):
    write(pyarrow.table({"q": [cell(1)] * 300 + [cell(4 * LIMIT)]}), tmp_path / "data")
    assert peak_bytes_to_refuse(read) < 3 * LIMIT
    with pytest.raises(BadInput) as refusal:
        read(longest=LIMIT)
    assert refusal.value.line == 301


def test_parquets_sizes_refuse_a_long_row_unread(read, tmp_path):
    table = pyarrow.table({"q": ["x", "x" * 2 * LIMIT]})
    pyarrow.parquet.write_table(table, tmp_path / "data", row_group_size=1)
    with pytest.raises(BadInput, match="rows 2 to 2 is longer"):
        read(longest=LIMIT)


def test_rows_that_are_long_only_together_are_read(read, tmp_path):
    texts = [letter * (LIMIT // 2) for letter in "abc"]
    table = pyarrow.table({"q": pyarrow.array(texts).dictionary_encode()})
    for write in (pyarrow.parquet.write_table, write_stream):
        write(table, tmp_path / "data")
        assert read(longest=LIMIT) == [{"q": text} for text in texts]


def test_a_line_break_may_be_a_whole_cell_or_part_of_a_name(read):
    assert read(b'q\n"\n"\nx') == [{"q": "\n"}, {"q": "x"}]
    assert read(b'"Row\nnumber";q\n1;x') == [{"q": "x", "Row\nnumber": 0}]


def test_a_tsv_cell_may_hold_indented_code(read):
    assert read(b'q\ta\nf\t"def f():\n\treturn 1"') == [{"q": "f", "a": "def f():\n\treturn 1"}]


@pytest.mark.parametrize(
    ("contents", "line", "cause"),
    [
        (b"q,a\n1,2\n1,2,3", 3, "the row has 3 cells, and the header 2"),
        (b'q,a\n"1,2\n3,4', 2, "a quote is never closed"),
        (b'q,a\n"1" 2,3', 2, "text follows a closing quote"),
        (b'q\ta\n1\t"x\n2\ty\n3\tz"', 2, "quotation mark here is closed on line 4"),
        (b"q,q\n1,2", 1, "two columns are called q"),
        (b"My data\nq\n1", 1, "the header seems to be on line 2"),
        (b"q,a\n\xe9,2", 2, "this is not UTF-8"),
        ("q,a\r\n1,2".encode("utf-16"), 1, "this is not UTF-8"),
        (b"q,a\n1," + b"2" * 200, 2, "the record is longer"),
        (b"[{},\n{}", 2, "the array is cut off"),
        (b'[{},\n{"q":\n,\n}]', 3, "expecting value"),
        (b'# note\n{"q": "a", "a": 1}', None, "a comment or a code fence"),
        (b"```json\n[\n  {}\n]\n```", None, "a comment or a code fence"),
        (b"[{} {}]", 1, "a comma is missing"),
        (b"[{},]", 1, "a comma follows the last"),
        (b"[{}] {}", 1, "there is more after the array"),
        (b"[1]", 1, "a record must be one JSON object"),
        (b"PK\x03\x04", None, "a zip file or a workbook"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(read, contents, line, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        read(contents, longest=100)
    assert refusal.value.line == line
