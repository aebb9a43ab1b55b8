"""A session whose steps go into a trace."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from ..capture.evidence import Backward
from ..capture.graph import Graph
from ..capture.layouts.layout import Layout, complete
from ..capture.layouts.parts import is_flat, is_on_mesh
from ..capture.layouts.pipeline import pipeline_layout
from ..capture.masters import Masters, find_masters, through_masters
from ..capture.optimizer_copies import snapshot_of
from ..capture.options import Options
from ..capture.phases import Phase
from ..capture.progress import Pace
from ..capture.session import Session
from ..capture.step import Step
from ..replay.modules.across_ranks import check_across_ranks
from ..replay.optimizer import replay_updates
from .laws.finite import origin_of_what_is_not_finite
from .mistakes.broadcast import broadcast_batches
from .mistakes.loss_inputs import wrong_loss_inputs
from .mistakes.repeats import WorkerWatch
from .mistakes.sampler_gap import Rollouts, sampler_gaps
from .step_output import StepOutput
from .step_writer import StepWriter


class TracingSession(Session):
    def __init__(self, options: Options) -> None:
        self.output: StepOutput | None = None
        self._traced: set[torch.Tensor] = set()  # as the optimizers hold them
        self._masters: Masters = {}
        self._recording_pace = Pace()
        self._before_update: dict[Optimizer, Optimizer | None] = {}  # copies, for a case
        super().__init__(options)
        self._workers = WorkerWatch(self.hooks, self.guard)
        self.rollouts = Rollouts(self.hooks, self.guard, self._passes.without_gradient)

    def choose_model(
        self, called: Sequence[torch.nn.Module], trained: Sequence[torch.Tensor]
    ) -> torch.nn.Module:
        raise NotImplementedError

    def find_leaders(self) -> list[int]:
        """The ranks that each write a trace. All ranks ask together, once."""
        return [0]

    @property
    def writer(self) -> StepWriter | None:
        return None if self.output is None else self.output.writer

    def on_graph(self, graph: Graph) -> None:
        self.step.mistakes += [*wrong_loss_inputs(graph), *broadcast_batches(graph)]
        self.step.mistakes += sampler_gaps(self.rollouts.tokens, graph)

    def on_backward(self, backward: Backward) -> None:
        if self.trained.zero or any(is_on_mesh(e) or is_flat(e) for e in self.trained.parameters()):
            return
        if any(each.laws for each in self.step.backwards):  # the first tells enough
            return
        if not all(each.isfinite().all() for each in self.step.raw.values()):
            with suppress(Exception):  # the user's code may raise anything; the step fails anyway
                backward.laws = origin_of_what_is_not_finite(backward)

    def before_update(self, optimizer: Optimizer, closure: Sequence[object] = ()) -> None:
        is_new = optimizer not in self.step.begun and self.phase is not Phase.WRITING
        super().before_update(optimizer, closure)
        is_wanted = self.options.material is not None and self.recording and not self.samples
        if is_wanted and is_new and not type(optimizer).__module__.startswith("torch."):
            self._before_update[optimizer] = snapshot_of(optimizer).optimizer

    def save_material(self, folder: Path) -> None:
        """Of the step that was last written."""
        if self.writer is not None:
            self.writer.save_material(folder, self._before_update)

    def on_event(self, event: str, text: str = "") -> None:
        if event == "update":
            self.rollouts.tokens = []

    def write(self, step: Step) -> bool:
        step.mistakes += self._workers.mistakes
        output = self.output = self.output or self._meet_model(step)
        if not step.updates.keys() <= self._traced:
            if self.writer is not None and self.writer.trace is not None:
                self.writer.add_notice(
                    f"update {self.updates} trains other tensors, so the recording ended before "
                    "it; begin there to check it"
                )
            return False
        self.on_event("writing")
        if self.whole_because and step.heard is not None:
            step.heard.notices.add(f"each step was checked whole, since {self.whole_because}")
        replay_updates(step)
        if step.heard is not None:
            check_across_ranks(step.heard)
        step = through_masters(step, self._masters) if self._masters else step
        number = self.updates - self.options.skip
        last = max(number, self.steps_wanted)
        output.write(step, f"update {number} of {last}{self._recording_pace.left(number, last)}")
        return True

    def add_log(self, logs: Mapping[str, Any]) -> None:
        if self.writer is not None:
            self.writer.add_log(logs)

    def _meet_model(self, step: Step) -> StepOutput:
        called = [use.module for backward in step.backwards for use in backward.uses]
        held = self.trained.parameters()
        layout = self.trained.zero.layout() if self.trained.zero else pipeline_layout(held)
        if layout is None:
            self._masters = find_masters(step, held, [*called, *self.trained.called])
        copies = {master for master, _ in self._masters.values()}
        # An optimizer whose model has never been called belongs to another run.
        touched = copies.union(*(each.parameters() for each in self.trained.called))
        optimizers = [
            each
            for each in self.optimizers()
            if each in step.finished or touched & set(self.trained.parameters([each]))
        ]
        trained = self.trained.parameters(optimizers)
        self._traced = set(trained)
        trained = [*(each for each in trained if each not in copies), *self._masters]
        layout = layout or Layout(self.choose_model(called, trained))
        return StepOutput(
            complete(layout, self.trained.shells),
            trained,
            self.options,
            self.on_event,
            self.samples,
            self.find_leaders(),
        )
