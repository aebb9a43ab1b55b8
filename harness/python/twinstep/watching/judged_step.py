"""Records one step of a watched run, as `check` would."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from torch.optim import Optimizer

from ..capture.options import CannotSample, Options
from ..capture.sampling.structure import wants_sampling
from ..capture.step import Step
from ..recording.tracing import TracingSession
from ..support import models


class StepObserver(Protocol):
    def trace_folder(self) -> Path: ...
    def on_recorded(self, step: "JudgedStep") -> None: ...
    def between_steps(self) -> None: ...


class JudgedStep(TracingSession):
    def __init__(
        self,
        options: Options,
        model: torch.nn.Module | None,
        optimizers: Callable[[], Sequence[Optimizer]],
        observer: StepObserver,
        on_end: Callable[[str, str], None],
    ) -> None:
        """Without `model`, it finds that. `on_end` gets the last event, and its text."""
        self.seconds = 0.0  # that it has taken to write
        self._model, self._optimizers = model, optimizers
        self._observer, self._on_end = observer, on_end
        super().__init__(options)

    def follow_updates(self) -> None:
        """It begins in the middle of a run, where any gradient has been stepped with."""
        self._accumulation.note_update(self.trained.parameters())

    def optimizers(self) -> Sequence[Optimizer]:
        return self._optimizers()

    def holds(self, module: torch.nn.Module) -> bool:
        if self._model is None:
            return any(each.requires_grad for each in module.parameters())
        return any(each is module for each in self._model.modules())

    def choose_model(
        self, called: Sequence[torch.nn.Module], trained: Sequence[torch.Tensor]
    ) -> torch.nn.Module:
        return models.find_model(called, trained) if self._model is None else self._model

    def on_pass(self, module: torch.nn.Module) -> bool:
        is_wanted = super().on_pass(module)
        if self.options.may_sample and not self.samples and wants_sampling(module):
            raise CannotSample(self.whole_because or "it trains in several parts")
        return is_wanted

    def after_update(self, optimizer: Optimizer) -> None:
        super().after_update(optimizer)
        if not self.active:
            self._observer.between_steps()

    def write(self, step: Step) -> bool:
        began = time.monotonic()
        self.options = replace(self.options, folder=self._observer.trace_folder(), replace=True)
        is_written = super().write(step)
        self.seconds += time.monotonic() - began
        return is_written

    def on_written(self) -> bool:
        if is_last := super().on_written():
            self._observer.on_recorded(self)
        return is_last

    def on_event(self, event: str, text: str = "") -> None:
        super().on_event(event, text)
        if event in ("done", "error", "unsampled", "not_by_token"):
            self._on_end(event, text)
