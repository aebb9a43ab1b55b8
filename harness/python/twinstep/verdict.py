"""Runs `twinstep check` on a trace."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any


class ProgramError(RuntimeError):
    """There is no verdict: the program is missing, the trace is bad input, or judging stopped."""


def find_program() -> str:
    """$TWINSTEP_PROGRAM, else `twinstep` on PATH, else the launcher of the checkout this is in."""
    folders = Path(__file__).resolve().parents
    checkout = folders[3] if folders[1].name == "python" and folders[2].name == "harness" else None
    program = (
        os.environ.get("TWINSTEP_PROGRAM")
        or shutil.which("twinstep")
        or (checkout and shutil.which("twinstep", path=checkout))
    )
    if not program or not shutil.which(program):
        raise ProgramError(
            f"cannot find {program or 'twinstep'}; put the program on PATH, or set "
            "TWINSTEP_PROGRAM to the ./twinstep of a checkout"
        )
    return program


def _judge(trace: str | os.PathLike[str]) -> tuple[dict[str, Any], str]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "result.json")
        words = [find_program(), "check", str(Path(trace).absolute()), "--json", str(file)]
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode not in (0, 1) or not file.exists():
            raise ProgramError(done.stderr.strip() or f"twinstep exited with {done.returncode}")
        return json.loads(file.read_bytes())["scenarios"][0], done.stdout


def check(trace: str | os.PathLike[str]) -> dict[str, Any]:
    """The trace's result (docs/results.md): `verdict`, `first_divergence`, `not_checked`..."""
    return _judge(trace)[0]


def assert_agrees(trace: str | os.PathLike[str]) -> dict[str, Any]:
    """Raises AssertionError, with the judge's message, unless the trace passes."""
    __tracebackhide__ = True  # for pytest
    result, report = _judge(trace)
    if result["verdict"] != "pass":
        raise AssertionError(f"the trainer disagrees with the reference\n\n{report}")
    compared = {each["stage"] for step in result["steps"] for each in step.get("comparisons", [])}
    if not compared & {"gradient", "update"}:
        raise AssertionError(f"no gradient and no update could be checked\n\n{report}")
    return result
