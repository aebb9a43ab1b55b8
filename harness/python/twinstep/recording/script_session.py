"""Follows a script that was not written for us, and reports to the program that started it."""

import atexit
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..capture.options import Options
from ..capture.phases import Phase
from ..support import models
from ..support.patching import wrap
from ..support.ranks import own_rank
from .questions import answer_questions
from .tracing import TracingSession

Report = Callable[[str, str], None]


class ScriptSession(TracingSession):
    """Takes every optimizer that is made, and the modules that hold their parameters."""

    def __init__(
        self, options: Options, scratch: Path, report: Report, halt: Callable[[], None]
    ) -> None:
        self._made: list[weakref.ref[torch.optim.Optimizer]] = []
        self._scratch, self._report, self._halt = scratch, report, halt
        self._claimed = False
        super().__init__(options)
        wrap(self.hooks, torch.optim.Optimizer, "__init__", self._make_optimizer)
        wrap(self.hooks, torch.optim.Optimizer, "__setstate__", self._make_optimizer)
        atexit.register(self.end)
        self.hooks.callback(atexit.unregister, self.end)

    def _make_optimizer(
        self,
        original: Callable[..., None],
        optimizer: torch.optim.Optimizer,
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        original(optimizer, *arguments, **keywords)
        if optimizer not in self.optimizers() and self.phase is not Phase.WRITING:
            self._made.append(weakref.ref(optimizer))
            self.on_optimizer()

    def on_optimizer(self) -> None:
        """The script has made one."""

    def on_call(self, module: torch.nn.Module) -> None:
        self._report("alive", "")
        super().on_call(module)

    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return [each for each in (ref() for ref in self._made) if each is not None]

    def holds(self, module: torch.nn.Module) -> bool:
        return any(each.requires_grad for each in module.parameters())

    def choose_model(
        self, called: Sequence[torch.nn.Module], trained: Sequence[torch.Tensor]
    ) -> torch.nn.Module:
        return models.find_model(called, trained)

    def on_event(self, event: str, text: str = "") -> None:
        self._report("alive", "")
        leads = own_rank() == 0
        if event == "update" and leads and not self._claim():
            return self.stop()
        if leads or event in ("error", "unsampled"):
            self._report(event, text)
        if event in ("done", "error", "unsampled"):
            self._halt()
        return None

    def on_written(self) -> bool:
        if self.options.judged_meanwhile and self.writer is not None:
            answer_questions(self._scratch, self._report, self.writer.store_run)
            self.writer.forget_step()
        return super().on_written()

    def _claim(self) -> bool:
        """Of processes that train independently, the first to take a step is recorded."""
        if not self._claimed:
            try:
                (self._scratch / "claim").touch(exist_ok=False)
            except FileExistsError:
                return False
        self._claimed = True
        return True
