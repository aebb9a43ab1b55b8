"""Fixtures that pytest finds wherever the package is installed."""

import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import pytest

from .verdict import Stages, assert_agrees, assert_check_passes


def _words(command: str | Path | Sequence[object]) -> list[str]:
    if isinstance(command, str):
        command = shlex.split(command)
    words = [str(command)] if isinstance(command, Path) else list(map(str, command))
    return [sys.executable, *words] if words and words[0].endswith(".py") else words


@pytest.fixture  # type: ignore[untyped-decorator]
def twinstep_check() -> Callable[..., dict[str, Any]]:
    """twinstep_check(command, base=None, require=(), **flags): asserts that a script trains right.

    A command is a string or a list of words. One that begins with a .py file gets this Python.
    Other keywords are flags of `twinstep check`, such as steps=5 or strict=True.
    """

    def check(command: Any, *, base: Any = None, require: Stages = (), **flags: object) -> Any:
        __tracebackhide__ = True
        if base is not None:
            flags["base"] = shlex.join(_words(base))
        arguments = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in flags.items()
            if value is not None and value is not False
        ]
        return assert_check_passes([*arguments, "--", *_words(command)], require)

    return check


@pytest.fixture  # type: ignore[untyped-decorator]
def twinstep_record(tmp_path_factory: Any) -> Callable[..., AbstractContextManager[Any]]:
    """with twinstep_record(model, optimizer, **options): asserts that the steps inside are right.

    The options are those of twinstep.Recorder, and `require` (by default gradient and update).
    """

    @contextmanager
    def record(
        model: Any, optimizer: Any, *, require: Stages = "gradient,update", **options: Any
    ) -> Iterator[Any]:
        __tracebackhide__ = True
        from .recorder import Recorder

        trace = tmp_path_factory.mktemp("trace")
        with Recorder(model, optimizer, trace, **options) as recorder:
            yield recorder
        assert_agrees(trace, require=require)

    return record
