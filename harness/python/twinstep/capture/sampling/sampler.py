"""Samples the steps of one run."""

import random
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...support import models
from ...support.documents import is_text
from ...support.formats import product_roundoff
from ...support.patching import Guard
from ...support.ranks import world_size
from ...trace.measures import Measure
from ..evidence import Backward
from ..graph import Graph
from ..options import CannotSample
from ..passes import Pass
from .elements import Elements
from .keeper import SampledKeeper
from .layer_measures import parameter_measures, row_measures
from .sketches import norm_of, sketch
from .structure import mixers_of


@dataclass
class Sample:
    """Of one step: the passes of one backward that has a gradient."""

    #: How many of the step's passes go by first.
    offset: int = 0
    passes: list[tuple[Pass, SampledKeeper]] = field(default_factory=list)
    measures: list[Measure] = field(default_factory=list)
    #: The model's vectors, as those passes read them.
    vectors: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)


class Sampler:
    def __init__(self, model: torch.nn.Module, guard: Guard) -> None:
        self.model, self.elements = model, Elements()
        self._guard, self._mixers = guard, mixers_of(model)
        self._sample, self._passes, self._steps = Sample(), 0, 0
        self._passes_in_step = 0
        self._micro_batches = [0]  # how many passes of the step came before each
        self._arrivals: dict[torch.Tensor, torch.Tensor] = {}

    def take(self) -> Sample:
        """The first step gives its first micro-batch, the next its last, and others any."""
        sample, offsets = self._sample, self._micro_batches[:-1] or [0]
        self._steps += bool(self._steps or sample.passes)
        offset = random.Random(self._steps).choice(offsets) if self._steps > 1 else offsets[-1]
        self._sample = Sample(offset if self._steps else 0)
        self._passes_in_step, self._micro_batches = 0, [0]
        return sample

    def see_pass(self, current: Pass) -> None:
        if current.module is not self.model:
            raise CannotSample("a step calls several models, or one part by part")
        if current.compiled or any(map(models.is_compiled, self.model.modules())):
            raise CannotSample("the model is compiled")
        if not is_text(current.named) or current.named.get("past_key_values") is not None:
            raise CannotSample("the model is given more than text")
        if world_size() == 1:  # replicas must choose alike
            table = self.model.get_input_embeddings().weight
            self.elements.prefer_rows(table, current.named["input_ids"])

    def keeper_for(self, current: Pass) -> SampledKeeper | None:
        self._passes_in_step += 1
        if self._sample.passes or self._passes_in_step <= self._sample.offset:
            return None
        self._passes += 1
        return SampledKeeper(current, self._mixers, self._passes - 1, self._guard)

    def watch_arrivals(self, stack: ExitStack, parameters: Sequence[torch.Tensor]) -> None:
        """Sketches what the next backward gives each parameter, before the script's hooks."""
        self._arrivals = {}
        for each in (one for one in parameters if one.requires_grad):
            models.hook_first(stack, each, partial(self._guard, self._see_arrival, each))

    def _see_arrival(self, parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            with _disable_current_modes():
                dense = gradient.detach().to_dense()
                arrival = torch.cat([sketch(dense), norm_of(dense)])
                self._arrivals[parameter] = self._arrivals.get(parameter, 0) + arrival

    def after_backward(self, backward: Backward, graph: Graph) -> None:
        if backward.direct or backward.hidden:
            raise CannotSample("the loss reads weights, or reaches past the model's outputs")
        if any(each.compiled for each in graph.cotangents):
            raise CannotSample("the model is compiled")
        if self._passes_in_step > self._micro_batches[-1]:
            self._micro_batches.append(self._passes_in_step)
        backward.arrivals = {key: each.cpu() for key, each in self._arrivals.items()}
        passes = [(each, each.tapped and each.tapped.keeper) for each in graph.cotangents]
        is_telling = any(each.any() for each in backward.arrivals.values())
        if is_telling and passes and not self._sample.passes and all(each for _, each in passes):
            with torch.autocast(next(self.model.parameters()).device.type, enabled=False):
                self._measure(passes, backward)

    def _measure(self, passes: list[tuple[Pass, SampledKeeper]], backward: Backward) -> None:
        working = backward.product_dtype
        sample, unit = self._sample, product_roundoff(working, self.model)
        for (current, keeper), use in zip(passes, backward.uses, strict=True):
            draws = current.draws
            if draws.hidden or draws.states or len(draws.drawn) > keeper.dropouts:
                raise CannotSample("the model draws random numbers outside nn.Dropout")
            if keeper.fused is not None:
                sample.measures += keeper.measure_fused_head(use)
            keeper.finish()
            sample.measures += row_measures(keeper, unit)
            sample.passes.append((replace(current, outputs={}, tapped=None, inputs=[]), keeper))
        keepers = [keeper for _, keeper in passes]
        sample.measures += parameter_measures(keepers, self.model, self._arrivals, unit, working)
        sample.vectors = {
            each: each.detach().to("cpu", copy=True)
            for each in self.model.parameters()
            if each.dim() < 2
        }
