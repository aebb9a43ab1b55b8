"""Runs `twinstep check`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_WHEEL_PROGRAM = str(Path(__file__).with_name("_program") / "bin" / "twinstep")

#: Names of stages, or one text with commas between them.
Stages = str | Iterable[str]


class VerdictWarning(UserWarning):
    """A trace passed, but with something unchecked, or something that is very likely a mistake."""


class ProgramError(RuntimeError):
    """There is no verdict: the program is missing, the trace is bad input, or judging stopped."""


def _other_than_our_command(program: str | None) -> str | None:
    """Where the package has no program, its own command would only come back here."""
    if program:
        with Path(program).open("rb") as file:
            if b"twinstep.__main__" in file.read(1024):
                return None
    return program


def find_program() -> str:
    """$TWINSTEP_PROGRAM, else the wheel's, else `twinstep` on PATH, else the launcher of the
    checkout that this is in."""
    folders = Path(__file__).resolve().parents
    checkout = folders[3] if folders[1].name == "python" and folders[2].name == "harness" else None
    program = (
        os.environ.get("TWINSTEP_PROGRAM")
        or shutil.which(_WHEEL_PROGRAM)
        or _other_than_our_command(shutil.which("twinstep"))
        or (checkout and shutil.which("twinstep", path=checkout))
    )
    if not program or not shutil.which(program):
        raise ProgramError(
            f"cannot find {program or 'twinstep'}; pip installs the program on x86-64 Linux only. "
            "Put it on PATH, or set TWINSTEP_PROGRAM to the ./twinstep of a checkout"
        )
    return program


def _judge(arguments: Sequence[str], require: Stages) -> tuple[dict[str, Any], str]:
    stages = require if isinstance(require, str) else ",".join(require)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "result.json")
        words = [find_program(), "check", "--json", str(file)]
        words += [*(["--require", stages] if stages else []), *arguments]
        done = subprocess.run(
            words,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
            env=os.environ | {"TWINSTEP_WHEEL_PYTHON": sys.executable},
        )
        if done.returncode not in (0, 1, 5) or not file.exists():
            raise ProgramError(done.stderr.strip() or f"twinstep exited with {done.returncode}")
        return json.loads(file.read_bytes())["scenarios"][0], done.stdout


def check(trace: str | os.PathLike[str], *, require: Stages = ()) -> dict[str, Any]:
    """The trace's result (docs/reference/results.md): `verdict`, `first_divergence` and so on."""
    return _judge([str(Path(trace).absolute())], require)[0]


def assert_agrees(trace: str | os.PathLike[str], *, require: Stages = ()) -> dict[str, Any]:
    """Raises AssertionError, with the judge's message, unless the trace passes.

    The stages of `require` must have been checked. A gradient, an update or a tensor that was not,
    and the judge's own warnings, come as a VerdictWarning.
    """
    __tracebackhide__ = True  # for pytest
    return assert_check_passes([str(Path(trace).absolute())], require)


def assert_check_passes(arguments: Sequence[str], require: Stages) -> dict[str, Any]:
    """As `assert_agrees`, for any arguments of `twinstep check`."""
    __tracebackhide__ = True
    result, report = _judge(arguments, require)
    if result["verdict"] == "incomplete":
        raise AssertionError(f"a required stage could not be checked\n\n{report}")
    if result["verdict"] != "pass":
        raise AssertionError(f"the trainer disagrees with the reference\n\n{report}")
    compared = {each["stage"] for step in result["steps"] for each in step.get("comparisons", [])}
    if not compared & {"gradient", "update"}:
        raise AssertionError(f"no gradient and no update could be checked\n\n{report}")

    reasons = result.get("why_not_checked", {})
    messages = [
        f"{stage} was not checked: {reasons[stage]}"
        for stage in ("gradient", "update")
        if stage in reasons
    ]
    if tensors := [each for each in result["not_checked"] if "/" in each]:
        messages.append(f"not checked: {', '.join(tensors[:4])}{', ...' * (len(tensors) > 4)}")
    messages += [
        ": ".join(filter(None, (each["tensor"], each["message"])))
        for each in result.get("warnings", [])
    ]
    if messages:
        warnings.warn("\n".join(messages), VerdictWarning, stacklevel=3)
    return result
