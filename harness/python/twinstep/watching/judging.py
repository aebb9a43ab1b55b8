"""Begins a judged step when one is due, and gives up on them where they cannot be had."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch

from ..capture.options import Options
from ..capture.phases import Phase
from ..replay.pristine import release_workers
from ..support.ranks import leave_side_group, world_size
from .judged_step import JudgedStep, StepObserver

_MOST_FAILURES = 3


class Judging:
    def __init__(
        self,
        options: Options,
        model: torch.nn.Module | None,
        optimizers: Callable[[], Sequence[torch.optim.Optimizer]],
        observer: StepObserver,
    ) -> None:
        self.is_due = self.is_possible = True
        self.session: JudgedStep | None = None
        self.notices: list[str] = []  # for the judge
        self._options, self._given = options, (model, optimizers, observer)
        self._failures = 0

    @property
    def is_replaying(self) -> bool:
        return self.session is not None and self.session.phase is Phase.WRITING

    def standing_aside(self) -> AbstractContextManager[None]:
        return nullcontext() if self.session is None else self.session.standing_aside()

    def replaying(self) -> AbstractContextManager[None]:
        return nullcontext() if self.session is None else self.session.replaying()

    def begin_if_due(self, after_update: bool) -> None:
        if self.session is None and self.is_due and self.is_possible:
            self.is_due, self.session = False, JudgedStep(self._options, *self._given, self._on_end)
            if after_update:
                self.session.follow_updates()

    def end(self) -> None:
        """The loop is over, and a step may still wait to be written."""
        if (session := self.session) is not None:
            self.is_possible = False
            session.end()

    def stop(self) -> None:
        """The other ranks may be waiting for this one, and then stop too."""
        session, self.session, self.is_possible = self.session, None, False
        if session is not None:
            session.stop()
        leave_side_group()
        release_workers()

    def _on_end(self, event: str, text: str) -> None:
        session, self.session = self.session, None
        if event == "done" or session is None:
            return
        if event == "not_by_token" and world_size() == 1:
            self._options = replace(self._options, by_blocks=True)
            return
        self._failures += 1
        if event != "error" or world_size() > 1 or self._failures == _MOST_FAILURES:
            self.stop()
        if event == "error":
            self.notices.append(f"a step could not be judged: {text}")
        else:
            self.notices.append(
                f"no step is judged, since the model is large and {text or 'mixes tokens'}; "
                "--effort full judges it whole, with about 100 more bytes a parameter"
            )
