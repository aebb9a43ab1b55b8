"""Records the steps of a PyTorch model and its optimizers, from within the user's program."""

import math
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from .capture.optimizers import inner_optimizer
from .capture.options import CannotRecord, Options
from .capture.session import Session
from .replay.model import Logits, Loss
from .support import models
from .support.documents import declared_targets, split_batch
from .trace.writer import Document, Schedule, replaceable_files

__all__ = ["CannotRecord", "Recorder"]


class _GivenSession(Session):
    """Of a model and optimizers that the user names."""

    def __init__(self, model: Any, optimizers: Sequence[Any], options: Options) -> None:
        self.error = ""
        self._given_model, self._given_optimizers = model, optimizers
        super().__init__(options)

    def optimizers(self) -> Sequence[Any]:
        return self._given_optimizers

    def holds(self, module: Any) -> bool:
        return any(each is module for each in self._given_model.modules())

    def choose_model(self, called: Sequence[Any], trained: Sequence[Any]) -> Any:
        return self._given_model

    def on_event(self, event: str, text: str = "") -> None:
        if event == "error":
            self.error = text
            warnings.warn(f"twinstep stopped recording: {text}", RuntimeWarning, stacklevel=1)


class Recorder:
    """Records the next `steps` updates into `folder`, and then takes its hooks off again.

    Use it in a `with` statement, or call `close`. `optimizer` may be a list of several. Each
    rank makes one; rank 0 writes. docs/recorder.md explains the options.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        folder: str | os.PathLike[str],
        *,
        steps: int = 3,
        weighting: Literal["token", "sequence"] = "token",
        dataset: Iterable[Document] | None = None,
        schedule: Schedule | None = None,
        logits: Logits | None = None,
        replace: bool = False,
        loss: Loss | None = None,
        reference: Any = None,
    ) -> None:
        if steps < 1 or weighting not in ("token", "sequence"):
            raise ValueError('steps must be at least 1, and weighting "token" or "sequence"')
        replaceable_files(Path(folder), replace)  # refuses now, and not after the first step
        by_deepspeed = models.is_deepspeed_engine(model)
        model = models.unwrapped(model)
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        optimizers = [inner_optimizer(each) for each in given]
        if not by_deepspeed:
            _require_own_parameters(model, optimizers)
        options = Options(
            folder,
            steps,
            weighting=weighting,
            dataset=dataset,
            schedule=schedule,
            logits=logits,
            loss=loss,
            reference=reference,
            replace=replace,
        )
        self._session = _GivenSession(model, optimizers, options)

    @property
    def error(self) -> str:
        """Why the recording stopped early; empty if it did not."""
        return self._session.error

    def add_batch(self, input_ids: Any, labels: Any = None, **fields: Any) -> None:
        """Tells it a micro-batch's documents, in place of those that it would find.

        `fields` may be `shift_labels` (targets that are shifted already), `attention_mask`,
        `position_ids` or `cu_seq_lens_q`.
        """
        batch = {"input_ids": input_ids, "labels": labels, **fields}
        if (targets := declared_targets(batch)) is None:
            raise ValueError("add_batch needs labels, or shift_labels, in the shape of input_ids")
        if (step := self._open_step()) is not None:
            step.given += split_batch(batch, targets)
            step.given_batches += 1

    def add_targets(self, targets: Any) -> None:
        """Tells it what `loss=` compares a micro-batch's output with, where that is no text."""
        if (step := self._open_step()) is not None:
            step.targets.append(torch.as_tensor(targets).detach().to("cpu", copy=True))

    def add_loss(self, loss: Any) -> None:
        """Adds to this rank's loss of the step, so that it is judged too. Ranks are averaged."""
        if (step := self._open_step()) is not None:
            step.loss = (step.loss or 0) + float(loss.detach() if torch.is_tensor(loss) else loss)

    def before_clipping(self, max_norm: float) -> None:
        """Declares that the trainer's own code is about to clip the global norm to this."""
        if self._session.active and math.isfinite(max_norm):
            self._session.before_clipping()["max_norm"] = float(max_norm)

    def close(self) -> None:
        """Takes the hooks off. Raises CannotRecord if there has been no step to judge."""
        session = self._session
        session.end()
        if session.steps_seen == 0:
            raise CannotRecord(
                session.error or "the optimizer took no step while it was being recorded"
            )
        if session.writer is not None and session.writer.refusal:
            raise CannotRecord(session.writer.refusal)

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._session.stop() if error else self.close()

    def _open_step(self) -> Any:
        self._session.guard(self._session.finish_step)
        return self._session.step if self._session.active else None


def _require_own_parameters(model: Any, optimizers: Sequence[Any]) -> None:
    stepped = [each for one in optimizers for group in one.param_groups for each in group["params"]]
    if not set(stepped) <= set(model.parameters()):
        raise CannotRecord(
            "the optimizer must step the model's own parameters; for separate master weights, "
            "use TraceWriter"
        )
    if not any(each.requires_grad for each in stepped):
        raise CannotRecord("no parameter of the optimizer requires a gradient")
