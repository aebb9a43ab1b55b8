"""Fuzzes our Python around `csv` and `json`: a file gives whole records, or is bad input."""

import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["twinstep"]):
    from twinstep.data import json_values
    from twinstep.data.errors import BadInput
    from twinstep.data.files import Wanted, open_records

WANTED = Wanted(["text", "prompt", "completion", "input_ids"], longest=2048)


def read(path: Path, block: int) -> list[tuple[int, bytes]] | None:
    json_values.BLOCK = block
    try:
        with open_records(path, WANTED) as (_, records):
            return list(records)
    except BadInput:
        return None


def main() -> None:
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        path = Path(file.name)

        def fuzz(contents: bytes) -> None:
            path.write_bytes(contents)
            records = read(path, 1 << 20)
            for line, text in records or []:
                assert line > 0 and b"\n" not in text
                assert isinstance(json.loads(text, parse_int=str), dict)
            if len(contents) < WANTED.longest and not contents.startswith(b"\x1f"):
                assert read(path, 1) == records, "the records depend on where the blocks end"

        atheris.Setup(sys.argv, fuzz)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
