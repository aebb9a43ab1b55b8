"""Writes the page and its figures, and touches no file that a report did not write."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from .errors import InputError, ReportError

# What reports wrote into a folder, in sha256sum's format. A figure that someone has renamed or
# edited since matches no line, and so is theirs.
LEDGER = ".twinstep-figures"


def check_destinations(page: Path, folder: Path, inputs: Sequence[Path]) -> None:
    try:
        if page.is_dir():
            raise InputError(f"{page}: is a folder; give --out a file, such as report.html")
        if not page.parent.is_dir():
            raise InputError(f"{page}: there is no folder {page.parent}; create it first")
        if page.exists() and any(page.samefile(each) for each in inputs):
            raise InputError(f"{page}: is one of the results; give --out another file")
        if page.exists() and not page.is_file():
            raise InputError(f"{page}: is not a regular file; give --out one")
        if (folder.exists() and not folder.is_dir()) or folder.resolve() == page.resolve():
            raise InputError(f"{folder}: is a file; give --figures a folder")
    except OSError as error:
        raise _cannot_write(page, error) from error


def write_report(page: Path, html: str, folder: Path, figures: Mapping[str, bytes]) -> None:
    try:
        _replace_figures(folder, figures)
    except OSError as error:
        raise _cannot_write(folder, error) from error
    try:
        _write_atomically(page.resolve(), html.encode())
    except OSError as error:
        raise _cannot_write(page, error) from error


def _cannot_write(path: Path, error: OSError) -> ReportError:
    return ReportError(f"{path}: cannot write ({error.strerror}); make room or name another place")


def _replace_figures(folder: Path, figures: Mapping[str, bytes]) -> None:
    ledger = folder / LEDGER
    if ledger.is_file():
        for stale in _listed_files(ledger):
            stale.unlink()
        ledger.unlink()
    if not figures:
        return
    folder.mkdir(parents=True, exist_ok=True)
    files = {_free_path(folder / name): content for name, content in figures.items()}
    # The ledger goes first, so that an interrupted report leaves no figure that it does not list.
    lines = (_ledger_line(path.name, content) + "\n" for path, content in files.items())
    _write_atomically(ledger, "".join(lines).encode())
    for path, content in files.items():
        _write_atomically(path, content)


def _ledger_line(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}"


def _listed_files(ledger: Path) -> Iterable[Path]:
    lines = set(ledger.read_text(encoding="utf-8", errors="replace").splitlines())
    names = {line.partition("  ")[2] for line in lines}
    # From the folder's own listing, so that no line can name a file elsewhere.
    return [
        path
        for path in ledger.parent.iterdir()
        if path.name in names
        and path.is_file()
        and _ledger_line(path.name, path.read_bytes()) in lines
    ]


def _free_path(wanted: Path) -> Path:
    others = (wanted.with_suffix(f".{copy}{wanted.suffix}") for copy in itertools.count(2))
    return next(path for path in itertools.chain([wanted], others) if not os.path.lexists(path))


def _write_atomically(path: Path, content: bytes) -> None:
    partial = _free_path(path.with_name(f".twinstep-{os.getpid()}.partial"))
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
