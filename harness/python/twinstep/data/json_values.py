"""A JSON array, or objects one after another, without holding the whole file."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from .errors import BadInput, too_long

BLOCK = 1 << 20
_SPACE = re.compile(r"[ \t\r\n]*")
_BRACES = re.compile(r"[{}]")
# Only where a value ends is wanted. The program reads its numbers.
_DECODER = json.JSONDecoder(parse_int=str)


class _ObjectEnd:
    """Finds the block in which an object ends. Parsing would take many times the text's memory."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._backslash = 0, False, ""

    def is_in(self, block: str) -> bool:
        text = (self._backslash + block).replace("\\\\", "").replace('\\"', "")
        self._backslash = "\\" if text.endswith("\\") else ""
        parts = text.split('"')
        braces = _BRACES.findall("".join(parts[self._in_string :: 2]))
        self._in_string ^= len(parts) % 2 == 0
        depth = self._depth
        for brace in braces:
            depth += 1 if brace == "{" else -1
            if depth == 0:
                return True
        self._depth = depth
        return False


class _Stream:
    def __init__(self, file: TextIO, longest: int) -> None:
        self._file, self._longest = file, longest
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self.take((space.end() if space else self._at) - self._at)
            if self._at < len(self._text) or not self._next_block():
                return self._text[self._at : self._at + 1]

    def take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += count
        self.line += taken.count("\n")
        return taken

    def record(self) -> tuple[int, str]:
        if self.peek() != "{":
            raise BadInput("a record must be one JSON object, {...}", self.line)
        for is_whole in (False, True):
            try:
                _, end = _DECODER.raw_decode(self._text, self._at)
                break
            except RecursionError:
                raise BadInput("nested deeper than 64 levels; flatten it", self.line) from None
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                # An error in the last line that was read may be only where the block ends.
                if is_whole or self._text.find("\n", error.pos) >= 0:
                    raise _invalid(error.msg.removesuffix(" at").lower(), line) from None
            self._read_rest_of_record()
        return self.line, self.take(end - self._at).replace("\n", " ")

    def _next_block(self) -> bool:
        self._text, self._at = self._file.read(BLOCK), 0
        return bool(self._text)

    def _read_rest_of_record(self) -> None:
        end, held, block = _ObjectEnd(), bytearray(), self._text[self._at :]
        while block:
            held += block.encode(errors="surrogateescape")
            if end.is_in(block):
                break
            if len(held) >= self._longest:
                raise too_long(self._longest, self.line)
            block = self._file.read(min(BLOCK, self._longest - len(held)))
        self._text, self._at = held.decode(errors="surrogateescape"), 0


def _invalid(reason: str, line: int) -> BadInput:
    return BadInput(f"not valid JSON ({reason}); correct it or write it again", line)


def json_records(file: TextIO, longest: int) -> Iterator[tuple[int, str]]:
    """Each object's first line, and its text as one line."""
    stream = _Stream(file, longest)
    if stream.peek() != "[":
        while stream.peek():
            yield stream.record()
        return
    stream.take(1)
    if stream.peek() != "]":
        yield stream.record()
    while stream.peek() == ",":
        stream.take(1)
        if stream.peek() == "]":
            raise _invalid("a comma follows the last record", stream.line)
        if stream.peek():
            yield stream.record()
    if stream.peek() != "]":
        reason = (
            "a comma is missing between two records" if stream.peek() else "the array is cut off"
        )
        raise _invalid(reason, stream.line)
    stream.take(1)
    if stream.peek():
        raise _invalid("there is more after the array", stream.line)
