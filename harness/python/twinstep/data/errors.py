"""How a failure reaches the program."""

from typing import Any


class BadInput(Exception):
    """The user's input is wrong. The program puts the file's name before the message."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def error_answer(error: Exception, libraries: str) -> dict[str, Any]:
    """`libraries` is what to install if an import failed."""
    message = f"{error}; pip install {libraries}" if isinstance(error, ImportError) else str(error)
    answer = {
        "error": message.encode(errors="replace").decode(),
        "bad_input": isinstance(error, BadInput),
    }
    if isinstance(error, BadInput) and error.line:
        answer["line"] = error.line
    return answer


def utf8(text: str, line: int) -> bytes:
    """Files are decoded with `surrogateescape`, so that a bad byte is found here, on its line."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise BadInput("this is not UTF-8; save the file as UTF-8 text", line) from None


def too_long(longest: int, line: int) -> BadInput:
    return BadInput(
        f"the record is longer than {longest >> 20} MiB; split it, or close its quotes or brackets",
        line,
    )
