"""Records the steps of a PyTorch model and its optimizers, from within the user's program."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal

import torch

from .capture.optimizers import inner_optimizer
from .capture.options import CannotRecord, Logits, Loss, Options
from .capture.step import Step
from .recording.tracing import TracingSession
from .support import models
from .support.documents import declared_targets, split_batch
from .trace.writer import Document, Schedule, replaceable_files
from .watching.judge import request_for
from .watching.monitor import Monitor

__all__ = ["CannotRecord", "Recorder"]


class _GivenSession(TracingSession):
    """Of a model and optimizers that the user names."""

    def __init__(
        self, model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer], options: Options
    ) -> None:
        self.error = ""
        self._given_model, self._given_optimizers = model, optimizers
        super().__init__(options)

    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return self._given_optimizers

    def holds(self, module: torch.nn.Module) -> bool:
        return any(each is module for each in self._given_model.modules())

    def choose_model(
        self, called: Sequence[torch.nn.Module], trained: Sequence[torch.Tensor]
    ) -> torch.nn.Module:
        return self._given_model

    def on_event(self, event: str, text: str = "") -> None:
        super().on_event(event, text)
        if event == "error":
            self.error = text
            warnings.warn(f"twinstep stopped recording: {text}", RuntimeWarning, stacklevel=1)


class Recorder:
    """Records the next `steps` updates into `folder`, and then takes its hooks off again.

    Use it in a `with` statement, or call `close`. `optimizer` may be a list of several. Each
    rank makes one; rank 0 writes. With `watch`, it stays on until it is closed.
    docs/reference/python.md explains the options.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        folder: str | os.PathLike[str],
        *,
        steps: int = 3,
        weighting: Literal["token", "sequence"] = "token",
        dataset: Iterable[Document] | None = None,
        schedule: Schedule | None = None,
        logits: Logits | None = None,
        replace: bool = False,
        loss: Loss | None = None,
        reference: torch.nn.Module | Callable[[], torch.nn.Module] | None = None,
        watch: bool = False,
        every: int | None = None,
        stop: bool = False,
    ) -> None:
        if steps < 1 or weighting not in ("token", "sequence"):
            raise ValueError('steps must be at least 1, and weighting "token" or "sequence"')
        if (every is not None or stop) and not watch:
            raise ValueError("every and stop go with watch=True")
        if watch and (dataset is not None or schedule is not None or (every or 1) < 1):
            raise ValueError("watch=True takes no dataset or schedule, and an every of 1 or more")
        if not watch:
            replaceable_files(Path(folder), replace)  # refuses now, and not after the first step
        model = models.unwrapped(model)
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        optimizers = [inner_optimizer(each) for each in given]
        if not any(each.requires_grad for each in model.parameters()):
            raise CannotRecord("no parameter of the model requires a gradient")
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
        self._recording = None if watch else _GivenSession(model, optimizers, options)
        self._monitor = None
        if watch:
            request = request_for(Path(folder), every or 0, stop)
            options = dataclasses.replace(options, steps=1, watched=True, may_sample=True)
            self._monitor = Monitor(request, options, model, optimizers)

    @property
    def _session(self) -> TracingSession | None:
        """None between a watched run's judged steps."""
        return self._recording if self._monitor is None else self._monitor.judging.session

    @property
    def error(self) -> str:
        """Why the recording stopped early; empty if it did not."""
        follower = self._recording or self._monitor
        return follower.error if follower else ""

    def add_batch(self, input_ids: object, labels: object = None, **fields: object) -> None:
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

    def add_targets(self, targets: torch.Tensor | Sequence[object]) -> None:
        """Tells it what `loss=` compares a micro-batch's output with, where that is no text."""
        if (step := self._open_step()) is not None:
            step.targets.append(torch.as_tensor(targets).detach().to("cpu", copy=True))

    def add_loss(self, loss: torch.Tensor | float) -> None:
        """Adds to this rank's loss of the step, so that it is judged too. Ranks are averaged."""
        if (step := self._open_step()) is not None:
            step.loss = (step.loss or 0) + float(
                loss.detach() if isinstance(loss, torch.Tensor) else loss
            )

    def add_rollout(self, input_ids: Sequence[int], log_probs: Sequence[float]) -> None:
        """Tells it a sequence that an outside engine has sampled since the last update: the prompt
        and the completion, and the engine's log-probability of each token of the completion."""
        if not 0 < len(log_probs) < len(input_ids):
            raise ValueError(
                "add_rollout needs a prompt, and a log-probability for each later token"
            )
        if self._open_step() is not None and self._session is not None:
            self._session.rollouts.add(list(map(int, input_ids)), list(map(float, log_probs)))

    def before_clipping(self, max_norm: float) -> None:
        """Declares that the trainer's own code is about to clip the global norm to this."""
        if self._session is not None and self._session.active and math.isfinite(max_norm):
            (self._session.guard(self._session.before_clipping) or {})["max_norm"] = float(max_norm)

    def close(self) -> None:
        """Takes the hooks off. Raises CannotRecord if there has been no step to judge."""
        if self._monitor is not None:
            self._monitor.close()
        if (session := self._recording) is None:
            return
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
        self._recording.stop() if error and self._recording else self.close()

    def _open_step(self) -> Step | None:
        if (session := self._session) is None:
            return None
        session.guard(session.finish_step)
        return session.step if session.active else None
