"""Takes finished steps from every rank to the trace, which rank 0 writes."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..capture import dropout
from ..capture.failures import DropoutIsOn, message_of
from ..capture.layouts.gathering import Gatherer
from ..capture.layouts.layout import Layout
from ..capture.options import CannotRecord, Options
from ..capture.shares import Share
from ..capture.step import Step
from ..replay.text import labelled_pieces
from ..support.ranks import from_rank, own_rank
from .step_writer import StepWriter


class StepOutput:
    """Every rank makes one. What rank 0 refuses, all refuse."""

    def __init__(
        self,
        layout: Layout,
        trained: Collection[Any],
        options: Options,
        on_event: Callable[[str, str], None],
    ) -> None:
        self._gatherer = Gatherer(layout, trained)
        self._options, self._on_event = options, on_event
        self.writer: StepWriter | None = None

    def write(self, step: Step, which: str, notices: list[str]) -> None:
        step.after_updates()
        step, shares = self._gatherer.gather(step)
        if not self._options.unattended:
            self._refuse_dropout(shares)
        try:
            if own_rank() == 0:
                self._on_event("writing", "")
                self.writer = self.writer or StepWriter(
                    self._gatherer.model, self._gatherer.trained, self._options
                )
                self._on_event(
                    "progress", f"recording {'a skipped step' if step.skipped else which}"
                )
                self.writer.write(step, shares, notices)
        except Exception as error:
            trained = self._gatherer.trained.values()
            from_rank(0, message_of(error, sum(each.numel() for each in trained)))
            raise
        if refusal := from_rank(0, ""):  # and every rank may now read the trace
            raise CannotRecord(refusal)

    def _refuse_dropout(self, shares: Sequence[Share]) -> None:
        uses = [use for each in shares for backward in each.backwards for use in backward.uses]
        labelled = any(each.given for each in shares) or labelled_pieces(uses)
        rates = dropout.rates_in_use(self._gatherer.model)
        if labelled and rates and any(use.drew_random_numbers for use in uses):
            raise DropoutIsOn(
                f"dropout is on ({', '.join(rates[:3])}{', ...' * (len(rates) > 3)}), so no "
                "reference can repeat the step; set every rate to 0 for this run"
            )
