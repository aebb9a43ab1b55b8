"""Follows the script that `twinstep check` or `twinstep watch` has started."""

import inspect
import runpy
import sys
import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from .capture.options import CannotRecord, Options
from .recording.base import BaseSession
from .recording.head import HeadSession
from .recording.heartbeat import Heartbeat
from .recording.script_session import Report, ScriptSession
from .replay.base.first_states import take_first_states
from .timing.pacing import Pacer
from .watching.monitor import Monitor


class _Function:
    """FILE.py:FUNCTION, loaded when it is first needed."""

    def __init__(self, given: str, report: Report) -> None:
        self._given, self._report = given, report

    @cached_property
    def _loaded(self) -> Callable[..., Any]:
        file, _, name = self._given.rpartition(":")
        sys.path.append(str(Path(file).parent))
        try:
            function: Callable[..., Any] = runpy.run_path(file)[name]
        except (Exception, SystemExit) as error:
            self._report("bad_input", f"{self._given}: cannot be loaded ({error!r})")
            raise CannotRecord(self._given) from error
        return function

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._loaded)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._loaded(*args, **kwargs)


def _function(given: str, report: Report) -> _Function | None:
    return _Function(given, report) if given else None


def _wait_to_be_killed() -> None:
    """What follows in the script could save a model that was only a test."""
    sys.stdout.flush()
    threading.Event().wait()


def attach(
    given: Mapping[str, Any], report: Report, halt: Callable[[], None] = _wait_to_be_killed
) -> Pacer | ScriptSession:
    """`given` is what harness/workflows/check/recording.cpp or gate/paced_script.cpp
    passes. Returns what follows the script."""
    scratch = Path(given["scratch"])
    if given.get("timed"):
        return Pacer(scratch, given["data_ranks"], given["timed"], report)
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
        may_go_on=given.get("may_go_on", False),
        may_sample=given.get("may_sample", False),
        by_blocks=given.get("by_blocks", False),
        accept=given.get("accept", ()),
        require=given["require"],
        strict=given["strict"],
        judged_meanwhile=given.get("judged_meanwhile", False),
        against=given.get("against", ""),
        material=Path(given["material"]) if given.get("material") else None,
        handover=Path(given["handover"]) if given.get("handover") else None,
    )
    if (run := given.get("base_run")) is not None:
        if not (own_draws := bool(given.get("own_generators"))):
            take_first_states(Path(given["handover"]))
        given_map = _function(given["map"], report)
        return BaseSession(run, given_map, own_draws, options, scratch, report, halt)
    session = HeadSession if options.against == "base" else ScriptSession
    return session(options, scratch, report, halt)


def watch(request: Mapping[str, object]) -> Monitor:
    """`request` is what harness/workflows/watch/watch.cpp passes."""
    options = Options(
        "",
        steps=1,
        unattended=True,
        watched=True,
        may_sample=not request["full"],
        accept=cast(list[str], request["accept"]),
        material=Path(str(request["case"])) if request["case"] else None,
    )
    return Monitor(request, options)
