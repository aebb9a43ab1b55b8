"""The tensor of a pass at which a known loss would have met its targets."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from ...support import models
from ...support.documents import IGNORED, declared_targets, shifted
from ..cross_entropy import Form, Reading, losses_of, read_log_probs, read_logits
from ..evidence import HeadKind
from ..graph import Graph, ends_in_log_softmax
from ..nodes import Edge
from ..passes import Pass


@dataclass
class Head:
    kind: HeadKind
    edge: Edge
    value: torch.Tensor  # with the classes last
    dim: int = -1  # of the classes, in the gradient
    labelled: torch.Tensor | None = None  # the targets that the library's labels give
    total: Callable[[], torch.Tensor | None] = lambda: None
    gradient: torch.Tensor | None = None  # once backward has run

    def keep(self, gradient: torch.Tensor) -> torch.Tensor:
        """What becomes `gradient`."""
        return gradient.clone()

    def pulled(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A target is pulled up most. Smoothing pushes one down that is learnt too well."""
        assert self.gradient is not None
        return self.gradient.argmin(-1).cpu(), self.gradient.abs().argmax(-1).cpu()

    def likely_targets(self, named: Mapping[str, object], count: float) -> Iterator[torch.Tensor]:
        """`count` is that of the terms, if this is the only head."""
        assert self.gradient is not None
        if self.labelled is not None:
            yield self.labelled
        if self.kind == "log_probs":
            return
        shape, active = self.value.shape[:-1], (self.gradient != 0).any(-1).cpu()
        arguments = (each for _, each in models.tensors_in(named))
        given = [one.cpu() for one in arguments if one.dtype == torch.long and one.shape == shape]
        next_tokens = [shifted(given[0])] if given and len(shape) > 1 else []
        for targets in (*next_tokens, *given[1:], *self.pulled()):
            if ((targets >= 0) & (targets < self.value.shape[-1]))[active].all():
                targets = targets.masked_fill(~active, IGNORED)
                if 0 < (missing := round(count) - int(active.sum())) <= int((~active).sum()):
                    yield self._with_learnt(targets, missing)
                yield targets

    def _with_learnt(self, targets: torch.Tensor, missing: int) -> torch.Tensor:
        """A target that is predicted with certainty may get no gradient, yet counts in the mean."""
        predicted = self.value.argmax(-1).cpu().masked_fill(targets != IGNORED, IGNORED)
        losses = losses_of(self.value, predicted).masked_fill(targets != IGNORED, math.inf)
        surest = losses.flatten().argsort()[:missing]
        return targets.flatten().index_put((surest,), predicted.flatten()[surest]).view_as(targets)

    def read(self, targets: torch.Tensor, form: Form, unit: float) -> Reading:
        assert self.gradient is not None
        if self.kind == "log_probs":
            return read_log_probs(self.value, self.gradient, targets)
        return read_logits(self.value, self.gradient, targets, form, unit)


def log_probs_key(outputs: Mapping[str, torch.Tensor], targets: torch.Tensor) -> str | None:
    shapes = (targets.shape, targets[..., 1:].shape)
    return next(
        (key for key in outputs if "log_prob" in key and outputs[key].shape in shapes), None
    )


def head_of(current: Pass, graph: Graph) -> Head | None:
    outputs, key = current.outputs, models.logits_key(current.outputs)
    is_labelled = models.is_causal_language_model(current.module)
    labelled = declared_targets(current.named) if is_labelled else None
    if key is not None and (edge := graph.output_edge(current, key)):
        fits = labelled is not None and labelled.shape == outputs[key].shape[:-1]
        if not ends_in_log_softmax(edge):
            return Head("logits", edge, outputs[key], labelled=labelled if fits else None)
    # One that gives logits may leave out targets by other inputs than its labels.
    labelled = declared_targets(current.named) if models.reads_images(current.module) else labelled
    if labelled is not None:
        key = log_probs_key(outputs, labelled)
        if key is not None and (edge := graph.output_edge(current, key)):
            return Head("log_probs", edge, outputs[key], labelled=labelled)
        if "logits" not in outputs and (edge := graph.output_edge(current, "loss")):
            return Head("fused", edge, outputs["loss"], labelled=labelled)
    if (inner := graph.inner_log_softmax(current)) is None:
        return None
    edge, value, dim = inner
    return Head("inner", edge, value.movedim(dim, -1), dim)
