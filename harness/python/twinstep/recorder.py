"""Hooks a PyTorch model and its optimizer, and writes their steps as a trace."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist

from . import interception, optimizers
from .architectures import Architecture, architecture_of
from .documents import split_batch
from .forward_watch import ForwardWatch
from .plain_runs import Logits, PlainRunner, default_logits
from .writer import Document, Schedule, TraceWriter, replaceable_files


class CannotRecord(RuntimeError):
    """A trace of this trainer could not be judged fairly. The message says what to change."""


@dataclass
class _Step:
    """What is known so far of the step under way, on this rank."""

    documents: list[Document] = field(default_factory=list)
    batches: int = 0
    given_batches: bool = False  # by `add_batch`, which then is the only source
    loss: float | None = None
    loss_scale: float = 1
    clip_norm: float | None = None
    gradient: dict[str, Any] | None = None  # as it was before clipping
    fields: dict[str, Any] | None = None  # for `add_step`, from just before the update
    scaler_is_stepping: bool = False


class Recorder:
    """Records the next `steps` updates into `folder`, and then takes its hooks off again.

    Use it in a `with` statement, or call `close`. Under DDP each rank makes one; rank 0 writes.
    docs/your-trainer.md explains the options.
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
    ) -> None:
        if steps < 1 or weighting not in ("token", "sequence"):
            raise ValueError('steps must be at least 1, and weighting "token" or "sequence"')
        replaceable_files(Path(folder), replace)  # refuses now, and not after the first step
        self._model = _unwrapped(model)
        self._optimizer = getattr(optimizer, "optimizer", optimizer)  # inside accelerate's
        self._trained = _trained_parameters(self._model, self._optimizer)
        self._folder, self._steps_left = folder, steps
        self._options: dict[str, Any] = {"dataset": dataset, "schedule": schedule}
        self._options |= {"weighting": weighting, "replace": replace}
        writes = not dist.is_initialized() or dist.get_rank() == 0
        self._architecture = (
            architecture_of(self._model) if writes and not logits else Architecture()
        )
        self._runner = PlainRunner(self._model, self._trained, weighting, logits or default_logits)
        self._writer: TraceWriter | None = None
        self._step = _Step()
        self._steps_seen = 0
        self._updates = {
            name: optimizers.updates_of(self._optimizer, group, self._trained[name])
            for group, names in self._groups()
            for name in names
        }
        self._updates_before = max(self._updates.values())

        self._hooks = hooks = ExitStack()
        self._forward = ForwardWatch(hooks, self._model, self._see_batch)
        hooks.callback(self._optimizer.register_step_pre_hook(self._before_update).remove)
        hooks.callback(self._optimizer.register_step_post_hook(self._after_update).remove)
        interception.watch_clipping(hooks, self._before_clip)
        interception.watch_loss_scaling(hooks, self._optimizer, self._see_scale, self._after_scaler)

    def add_batch(self, input_ids: Any, labels: Any = None, **fields: Any) -> None:
        """Tells it a micro-batch, where the model is not called with `input_ids` and `labels`.

        `fields` may be `shift_labels` (targets that are shifted already), `attention_mask`,
        `position_ids` or `cu_seq_lens_q`.
        """
        if labels is None and "shift_labels" not in fields:
            raise ValueError("add_batch needs labels, or shift_labels")
        if self._steps_left == 0:
            return
        if not self._step.given_batches:
            self._step.documents, self._step.batches, self._step.given_batches = [], 0, True
        self._step.documents += split_batch({"input_ids": input_ids, "labels": labels, **fields})
        self._step.batches += 1

    def add_loss(self, loss: Any) -> None:
        """Adds to this rank's loss of the step, so that it is judged too. Ranks are averaged."""
        self._step.loss = (self._step.loss or 0) + float(
            loss.detach() if torch.is_tensor(loss) else loss
        )

    def before_clipping(self, max_norm: float) -> None:
        """For a trainer that clips the global norm without `torch.nn.utils`."""
        if self._steps_left > 0:
            self._step.gradient = self._current_gradient()
            self._step.clip_norm = max_norm if math.isfinite(max_norm) else None

    def close(self) -> None:
        """Takes the hooks off. Raises CannotRecord if there has been no step."""
        self._stop()
        if self._steps_seen == 0:
            raise CannotRecord("the optimizer took no step while it was being recorded")

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._stop() if error else self.close()

    def _stop(self) -> None:
        self._steps_left = 0
        self._hooks.close()

    def _groups(self) -> list[tuple[Mapping[str, Any], list[str]]]:
        names = {parameter: name for name, parameter in self._trained.items()}
        return [
            (group, [names[each] for each in group["params"] if each in names])
            for group in self._optimizer.param_groups
        ]

    def _see_batch(self, batch: Mapping[str, Any]) -> None:
        if self._steps_left == 0:
            self._stop()  # here, since the optimizer cannot lose a hook while it runs them
            return
        self._step.gradient = None  # a clip before this pass was not the step's last
        labels = batch.get("labels") if batch.get("shift_labels") is None else batch["shift_labels"]
        shapes = {getattr(each, "shape", None) for each in (batch.get("input_ids"), labels)}
        if not self._step.given_batches and len(shapes) == 1 and None not in shapes:
            self._step.documents += split_batch(batch)
            self._step.batches += 1

    def _before_clip(self, parameters: list[Any], max_norm: float) -> None:
        if not set(self._trained.values()).isdisjoint(parameters):
            self.before_clipping(max_norm)

    def _current_gradient(self) -> dict[str, Any]:
        return {
            name: (torch.zeros_like(each) if each.grad is None else each.grad.to_dense())
            .detach()
            .clone()
            for name, each in self._trained.items()
        }

    def _see_scale(self, scale: float) -> None:
        self._step.loss_scale, self._step.scaler_is_stepping = scale, True

    def _after_scaler(self) -> None:
        if self._step.scaler_is_stepping:  # still, so it did not call the optimizer
            self._before_update(skipped=True)
            self._after_update()

    def _before_update(self, *_: Any, skipped: bool = False) -> None:
        step = self._step
        if self._steps_left == 0 or step.fields is not None:
            return
        # A fused optimizer is called whatever happened, and skips and unscales by itself.
        skipped = skipped or bool(getattr(self._optimizer, "found_inf", False))
        if step.gradient is None:
            step.gradient = self._current_gradient()
        if (scale := getattr(self._optimizer, "grad_scale", None)) is not None:
            step.gradient = {name: each / scale for name, each in step.gradient.items()}

        fields = self._gather(step) | {"skipped": skipped, "loss_scale": step.loss_scale}
        self._refuse_dropout(fields["documents"])
        step.fields = fields
        if dist.is_initialized() and dist.get_rank() != 0:
            return
        fields["lr"] = float(self._optimizer.param_groups[0]["lr"])
        fields["weights"] = {name: each.detach().clone() for name, each in self._trained.items()}
        if self._writer is None:
            self._start_trace(fields)
        if skipped:
            return
        fields |= {"gradient": step.gradient, "groups": self._groups_of_this_update()}
        lengths = [len(each["input_ids"]) for each in fields["documents"]]
        if lengths and self._architecture.needs_plain_runs(max(lengths)):
            fields["plain_runs"] = self._run_plainly(fields)

    def _after_update(self, *_: Any) -> None:
        if (fields := self._step.fields) is None:
            return
        if self._writer is not None:
            if self._settings() is not None:
                fields["m"], fields["v"] = optimizers.moments_of(self._optimizer, self._trained)
            self._writer.add_step(updated=self._trained, **fields)
        self._steps_seen += 1
        self._steps_left -= 0 if fields["skipped"] else 1
        self._step = _Step()
        if self._steps_left == 0 and dist.is_initialized():
            dist.barrier()  # so that every rank may now read the trace

    def _gather(self, step: _Step) -> dict[str, Any]:
        own = (step.documents, step.batches, step.loss)
        ranks = [own] * (dist.get_world_size() if dist.is_initialized() else 1)
        if len(ranks) > 1:
            dist.all_gather_object(ranks, own)
        losses = [loss for _, _, loss in ranks if loss is not None]
        return {
            "documents": [each for documents, _, _ in ranks for each in documents],
            "ranks": len(ranks),
            "micro_batches": max(batches for _, batches, _ in ranks) or None,
            "loss": sum(losses) / len(ranks) if losses else None,
        }

    def _refuse_dropout(self, documents: list[Document]) -> None:
        dropout = self._forward.dropout_in_use()
        if documents and self._forward.drew_random_numbers and dropout:
            self._stop()
            raise CannotRecord(
                f"dropout is on ({', '.join(dropout[:3])}{', ...' * (len(dropout) > 3)}), so no "
                "reference can repeat the step; set every rate to 0 for this run"
            )

    def _settings(self) -> list[dict[str, Any]] | None:
        """Of each group, if the judge has the algorithm."""
        found = [optimizers.settings_of(self._optimizer, group) for group, _ in self._groups()]
        known = [each for each in found if each is not None]
        return known if len(known) == len(found) else None

    def _groups_of_this_update(self) -> list[dict[str, Any]]:
        groups = []
        for settings, (_, names) in zip(self._settings() or [], self._groups(), strict=False):
            if self._step.clip_norm is not None:
                settings["clip_norm"] = min(
                    self._step.clip_norm, settings.get("clip_norm", math.inf)
                )
            by_update: dict[int, list[str]] = {}
            for name in names:
                if self._trained[name].grad is not None:  # or the optimizer passes it over
                    self._updates[name] += 1
                    by_update.setdefault(self._updates[name], []).append(name)
            groups += [
                settings | {"parameters": some, "update": n} for n, some in by_update.items()
            ]
        return groups

    def _start_trace(self, fields: dict[str, Any]) -> None:
        frozen = {
            name: each for name, each in self._model.named_parameters() if name not in self._trained
        }
        config, confirmed = self._architecture.config, self._architecture.confirmed
        if config is not None:
            fields["weights"] |= frozen
        settings = self._settings()
        if settings is not None and self._updates_before > 0:
            moments = optimizers.moments_of(self._optimizer, self._trained)
            fields["m_before"], fields["v_before"] = moments
        clip = {} if self._step.clip_norm is None else {"clip_norm": self._step.clip_norm}
        self._writer = TraceWriter(
            self._folder,
            model=config if confirmed else None,
            maybe_model=None if confirmed else config,
            optimizer=settings[0] | clip if settings else None,
            precision=self._forward.precision(),
            frozen=list(frozen) if config is not None else [],
            first_step=self._updates_before + 1,
            producer=f"{type(self._model).__name__} with {type(self._optimizer).__name__}, "
            f"PyTorch {torch.__version__}",
            **self._options,
        )

    def _run_plainly(self, fields: Mapping[str, Any]) -> Any:
        documents = fields["documents"]
        batch_size = math.ceil(len(documents) / (fields["ranks"] * fields["micro_batches"]))
        self._forward.paused = True
        try:
            return self._runner.runs(
                documents, self._forward.product_dtype, self._step.loss_scale, batch_size
            )
        except Exception as error:
            if self._architecture.config is not None and not self._architecture.confirmed:
                return ()  # the reference may have the model; if not, `check` says what it left out
            self._stop()
            raise CannotRecord(
                f"the model could not be run plainly, on one document and in fp64: {error}. Give "
                "`logits=lambda model, ids: ...`, and use no kernel that lacks fp64"
            ) from error
        finally:
            self._forward.paused = False


def _unwrapped(model: Any) -> Any:
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def _trained_parameters(model: Any, optimizer: Any) -> dict[str, Any]:
    stepped = {each for group in optimizer.param_groups for each in group["params"]}
    own = dict(model.named_parameters())
    sharded = any(type(each).__name__ in ("DTensor", "FlatParameter") for each in stepped)
    if sharded or not stepped <= set(own.values()):
        raise CannotRecord(
            "the optimizer must step the model's own, whole parameters; for shards or separate "
            "master weights, gather them and use TraceWriter"
        )
    trained = {name: each for name, each in own.items() if each in stepped and each.requires_grad}
    if not trained:
        raise CannotRecord("no parameter of the optimizer requires a gradient")
    return trained
