"""Records the script that `twinstep check -- COMMAND` has started, and reports to that program."""

import runpy
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .capture.options import CannotRecord, Options
from .capture.script_session import Report, ScriptSession
from .recording.head import HeadSession
from .recording.heartbeat import Heartbeat
from .recording.pacing import Pacer
from .replay.base.first_states import take_first_states
from .replay.base.run import BaseSession


def _function(given: str, report: Report) -> Any:
    """FILE.py:FUNCTION, loaded when it is first called."""
    if not given:
        return None
    file, _, name = given.rpartition(":")
    loaded: list[Any] = []

    def call(*arguments: Any) -> Any:
        if not loaded:
            sys.path.append(str(Path(file).parent))
            try:
                loaded.append(runpy.run_path(file)[name])
            except (Exception, SystemExit) as error:
                report("bad_input", f"{given}: cannot be loaded ({error!r})")
                raise CannotRecord(given) from error
        return loaded[0](*arguments)

    return call


def _wait_to_be_killed() -> None:
    """What follows in the script could save a model that was only a test."""
    sys.stdout.flush()
    threading.Event().wait()


def attach(
    given: Mapping[str, Any], report: Report, halt: Callable[[], None] = _wait_to_be_killed
) -> Any:
    """`given` is what harness/workflows/check/recording.cpp or gate/paced_script.cpp
    passes. Returns what follows the script."""
    scratch = Path(given["scratch"])
    if given.get("timed"):
        return Pacer(scratch, given["data_ranks"], report)
    if given.get("has_timeout"):
        report = Heartbeat(report)
    options = Options(
        given["trace"],
        given["steps"],
        given["skip"],
        given["weighting"] or None,
        loss=_function(given["loss"], report),
        reference=_function(given["reference"], report),
        unattended=True,
        require=given["require"],
        strict=given["strict"],
        one_step_at_a_time=given.get("one_step_at_a_time", False),
        against=given.get("against", ""),
        handover=Path(given["handover"]) if given.get("handover") else None,
    )
    if (run := given.get("base_run")) is not None:
        if not given.get("own_generators"):
            take_first_states(Path(given["handover"]))
        return BaseSession(run, _function(given["map"], report), options, scratch, report, halt)
    session = HeadSession if options.against == "base" else ScriptSession
    return session(options, scratch, report, halt)
