"""Takes finished steps from every rank to the trace, which rank 0 writes."""

from collections.abc import Callable, Collection

import torch

from ..capture.failures import message_of
from ..capture.layouts.gathering import Gatherer
from ..capture.layouts.layout import Layout
from ..capture.options import CannotRecord, CannotSample, Options
from ..capture.step import Step
from ..support.ranks import from_rank, own_rank
from .step_writer import StepWriter


class StepOutput:
    """Every rank makes one. What rank 0 refuses, all refuse."""

    def __init__(
        self,
        layout: Layout,
        trained: Collection[torch.Tensor],
        options: Options,
        on_event: Callable[[str, str], None],
    ) -> None:
        self._gatherer = Gatherer(layout, trained)
        self._options, self._on_event = options, on_event
        self.writer: StepWriter | None = None

    def write(self, step: Step, which: str) -> None:
        step, shares = self._gatherer.gather(step)
        try:
            if own_rank() == 0:
                self.writer = self.writer or StepWriter(
                    self._gatherer.model, self._gatherer.trained, self._options
                )
                self._on_event(
                    "progress", f"recording {'a skipped step' if step.skipped else which}"
                )
                self.writer.write(step, shares)
        except Exception as error:
            trained = self._gatherer.trained.values()
            message = message_of(error, sum(each.numel() for each in trained))
            from_rank(0, error if isinstance(error, CannotSample) else CannotRecord(message))
            raise
        refusal: CannotRecord | None = None
        if refusal := from_rank(0, refusal):  # and every rank may now read the trace
            raise refusal
