"""Turns data files into JSONL for the program (harness/input/data/record_file.cpp).

A request is a line of JSON. The answer is a line with the file's format, a line "LINE RECORD" for
each record, and a last object, which is empty or holds an error.
"""

import json
import os
import sys
from pathlib import Path

from .errors import error_answer
from .files import Wanted, open_records


def main() -> None:
    with os.fdopen(sys.stdout.fileno(), "wb", closefd=False) as out:
        for line in sys.stdin.buffer:
            request = json.loads(line)
            path = Path(os.fsdecode(bytes(request.pop("file"))))
            end = {}
            try:
                with open_records(path, Wanted(**request)) as (kind, records):
                    out.write(json.dumps({"format": kind}).encode() + b"\n")
                    out.writelines(b"%d %s\n" % record for record in records)
            except Exception as error:
                end = error_answer(error, "pyarrow")
            out.write(json.dumps(end).encode() + b"\n")
            out.flush()


if __name__ == "__main__":
    try:
        main()
    except ConnectionError:
        os._exit(0)  # the program has read all that it wants
