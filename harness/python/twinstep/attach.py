"""Records the script that `twinstep check -- COMMAND` has started, and reports to that program."""

import atexit
import runpy
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from . import models
from .options import CannotRecord, Options
from .session import Session
from .watch.patching import wrap

Report = Callable[[str, str], None]


class _ScriptSession(Session):
    """Takes every optimizer that is made, and the modules that hold their parameters."""

    def __init__(
        self, options: Options, scratch: Path, report: Report, halt: Callable[[], None]
    ) -> None:
        self._made: list[weakref.ref[Any]] = []
        self._scratch, self._report, self._halt = scratch, report, halt
        self._claimed = False
        super().__init__(options)
        wrap(self.hooks, torch.optim.Optimizer, "__init__", self._make_optimizer)
        wrap(self.hooks, torch.optim.Optimizer, "__setstate__", self._make_optimizer)
        atexit.register(self.end)
        self.hooks.callback(atexit.unregister, self.end)

    def _make_optimizer(
        self, original: Any, optimizer: Any, *arguments: Any, **keywords: Any
    ) -> None:
        original(optimizer, *arguments, **keywords)
        if optimizer not in self.optimizers():
            self._made.append(weakref.ref(optimizer))

    def optimizers(self) -> Sequence[Any]:
        return [each for each in (ref() for ref in self._made) if each is not None]

    def holds(self, module: Any) -> bool:
        return any(each.requires_grad for each in module.parameters())

    def choose_model(self, called: Sequence[Any], trained: Sequence[Any]) -> Any:
        return models.find_model(called, trained)

    def on_event(self, event: str, text: str = "") -> None:
        leads = not dist.is_initialized() or dist.get_rank() == 0
        if event == "update" and leads and not self._claim():
            return self.stop()
        if leads or event == "error":
            self._report(event, text)
        if event in ("done", "error"):
            self._halt()
        return None

    def _claim(self) -> bool:
        """Of processes that train independently, the first to take a step is recorded."""
        if not self._claimed:
            try:
                (self._scratch / "claim").touch(exist_ok=False)
            except FileExistsError:
                return False
        self._claimed = True
        return True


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
) -> Session:
    """`given` is what harness/workflows/check/recording.cpp passes."""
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
    )
    return _ScriptSession(options, Path(given["scratch"]), report, halt)
