"""Takes finished steps from every rank to the trace, which a leader writes: rank 0, and on each
other machine the first rank, for that machine's `check`."""

from collections.abc import Callable, Collection

import torch

from ..capture.failures import message_of
from ..capture.layouts.gathering import Gatherer
from ..capture.layouts.layout import Layout
from ..capture.options import CannotRecord, CannotSample, Options
from ..capture.step import Step
from ..support.ranks import from_every_rank, own_rank
from .sampled_oracle import samples_of_all_ranks
from .step_writer import StepWriter


class StepOutput:
    """Every rank makes one. What a leader refuses, all refuse."""

    def __init__(
        self,
        layout: Layout,
        trained: Collection[torch.Tensor],
        options: Options,
        on_event: Callable[[str, str], None],
        sampled: bool,
        leaders: Collection[int],
    ) -> None:
        self._gatherer = Gatherer(layout, trained, sampled, leaders)
        self._leads = own_rank() in leaders
        self._options, self._on_event = options, on_event
        self.writer: StepWriter | None = None

    def write(self, step: Step, which: str) -> None:
        if self._leads:
            self._on_event("progress", f"recording {'a skipped step' if step.skipped else which}")
        step, shares = self._gatherer.gather(step)
        samples = [] if step.sample is None or step.skipped else samples_of_all_ranks(step)
        model, trained = self._gatherer.model, self._gatherer.trained
        try:
            if self._leads:
                self.writer = self.writer or StepWriter(model, trained, self._options)
                self.writer.write(step, shares, samples)
        except Exception as error:
            message = message_of(error, trained.values(), step.sample is not None)
            from_every_rank(error if isinstance(error, CannotSample) else CannotRecord(message))
            raise
        refusals: list[CannotRecord | None] = from_every_rank(None)
        for each in filter(None, refusals):  # and every rank may now read the trace
            raise each
