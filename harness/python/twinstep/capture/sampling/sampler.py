"""Samples the steps of one run."""

import random
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...support import models
from ...support.formats import product_roundoff
from ...support.patching import Guard
from ...support.ranks import from_every_rank, world_size
from ...trace.measures import Measure
from ..evidence import Backward
from ..graph import Graph
from ..options import CannotSample
from ..passes import Pass
from .eager import EagerRuns, compiled_measures
from .elements import Elements
from .keeper import SampledKeeper
from .layer_measures import fused_head_measures, layer_measures, parameter_measures
from .sketches import arrival_of
from .structure import Structure

_OTHER_DRAWS = "the model draws random numbers outside nn.Dropout"


@dataclass
class Sample:
    """Of one step: the passes of one backward that has a gradient."""

    structure: Structure
    #: How many of the step's passes go by first.
    offset: int = 0
    passes: list[tuple[Pass, SampledKeeper]] = field(default_factory=list)
    measures: list[Measure] = field(default_factory=list)
    compiled: list[Measure] = field(default_factory=list)  # against an eager run of them
    working: torch.dtype = torch.float32  # the narrowest format of those passes


def _runs_compiled(module: torch.nn.Module) -> bool:
    return models.is_compiled(module) or hasattr(module.forward, "_torchdynamo_orig_callable")


class Sampler:
    def __init__(self, structure: Structure, guard: Guard, eager: EagerRuns) -> None:
        self._eager = eager
        self.structure, self.elements, self._guard = structure, Elements(), guard
        self._model, self._weights = structure.model, structure.weights
        self._sample, self._passes, self._steps = Sample(structure), 0, 0
        self._passes_in_step, self._is_due = 0, False
        self._micro_batches = [0]  # how many passes of the step came before each
        self._arrivals: dict[torch.Tensor, torch.Tensor] = {}

    def take(self) -> Sample:
        """The first step gives its first micro-batch, the next its last, and others any."""
        sample, offsets = self._sample, self._micro_batches[:-1] or [0]
        self._steps += bool(self._steps or sample.passes)
        offset = random.Random(self._steps).choice(offsets) if self._steps > 1 else offsets[-1]
        self._sample = Sample(self.structure, offset if self._steps else 0)
        self._passes_in_step, self._micro_batches = 0, [0]
        return sample

    def see_pass(self, current: Pass) -> None:
        named = current.named
        if current.module is not self._model:
            raise CannotSample("a step calls several models, or one part by part")
        if not torch.is_tensor(named.get("input_ids")) or named.get("past_key_values") is not None:
            raise CannotSample("the model is given embeddings, or a cache")
        if world_size() == 1:  # ranks must choose alike
            for table in self._weights.of(self._model.get_input_embeddings()).values():
                self.elements.prefer_rows(table, named["input_ids"])
        self._passes_in_step += 1
        self._is_due = not self._sample.passes and self._passes_in_step > self._sample.offset
        if current.compiled or any(map(_runs_compiled, self._model.modules())):
            if self._weights.sharded or any(
                each.name == "experts" for each in self.structure.kinds
            ):
                raise CannotSample("the model is compiled, and is sharded or a mixture")
            current.repeated, self._is_due = self._is_due, False

    def keeper_for(self, current: Pass) -> SampledKeeper | None:
        return self._new_keeper(current) if self._is_due else None

    def _new_keeper(self, current: Pass) -> SampledKeeper:
        self._passes += 1
        return SampledKeeper(current, self.structure, self._passes - 1, self._guard)

    def watch_arrivals(self, stack: ExitStack, parameters: Sequence[torch.Tensor]) -> None:
        """Sketches what the next backward gives each parameter, before the script's hooks."""
        self._arrivals = {}
        for each in (one for one in parameters if one.requires_grad):
            if (leaf := self._weights.leaf(each)) is not None and leaf.requires_grad:
                models.hook_first(stack, leaf, partial(self._guard, self._see_arrival, each))

    def _see_arrival(self, parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            with _disable_current_modes():
                self._arrivals[parameter] = self._arrivals.get(parameter, 0) + arrival_of(gradient)

    def after_backward(self, backward: Backward, graph: Graph) -> None:
        is_sharded = not self._weights.sharded.keys().isdisjoint(graph.leaves)
        if backward.direct or backward.hidden or is_sharded:
            raise CannotSample("the loss reads weights, or reaches past the model's outputs")
        if self._passes_in_step > self._micro_batches[-1]:
            self._micro_batches.append(self._passes_in_step)
        backward.arrivals = {key: each.cpu() for key, each in self._arrivals.items()}
        passes = list(graph.cotangents)
        if self._sample.passes or not passes or not all(e.tapped or e.repeated for e in passes):
            return
        if any(each.draws.hidden or each.draws.states for each in passes):
            raise CannotSample(_OTHER_DRAWS)
        is_telling = any(each.any() for each in backward.arrivals.values())
        if not (any(from_every_rank(is_telling)) if self._weights.sharded else is_telling):
            return
        with torch.autocast(next(self._model.parameters()).device.type, enabled=False):
            if any(each.repeated for each in passes):
                return self._measure_compiled(graph, backward)
            keepers = [each.tapped.keeper for each in passes]
            return self._measure(passes, keepers, self._arrivals, backward)

    def _measure_compiled(self, graph: Graph, backward: Backward) -> None:
        sample, passes = self._sample, list(graph.cotangents)
        if any(each.draws or any(map(self._draws_masks, each.module.modules())) for each in passes):
            raise CannotSample("the model is compiled, and draws random numbers")
        keepers = list(map(self._new_keeper, passes))
        eager = self._eager.tapped(graph.cotangents, keepers)
        self._measure(passes, keepers, eager, backward)
        runs = eager, self._eager.nudged(graph.cotangents, sample.working)
        unit = product_roundoff(sample.working, self._model)
        sample.compiled += compiled_measures(
            self.structure, self._arrivals, runs, sample.measures, unit
        )

    def _draws_masks(self, module: torch.nn.Module) -> bool:
        return isinstance(module, torch.nn.Dropout) and self.structure.kind(module) is not None

    def _measure(
        self,
        passes: Sequence[Pass],
        keepers: Sequence[SampledKeeper],
        arrivals: Mapping[torch.Tensor, torch.Tensor],
        backward: Backward,
    ) -> None:
        sample, structure = self._sample, self.structure
        formats = [backward.product_dtype, *(each.taps.autocast for each in keepers)]
        formats += [self._weights.outline(e).dtype for e in self._weights.names if e.dim() > 1]
        sample.working = next((each for each in formats if each in models.NARROW), torch.float32)
        unit = product_roundoff(backward.product_dtype, self._model)
        for current, keeper, use in zip(passes, keepers, backward.uses, strict=True):
            if len(current.draws.drawn) > keeper.dropouts:
                raise CannotSample(_OTHER_DRAWS)
            if not keeper.taps.root.children:
                raise CannotSample("no call of the model's modules was seen")
            if keeper.fused is not None:
                sample.measures += fused_head_measures(keeper, structure, use)
            keeper.finish()
            sample.passes.append((replace(current, outputs={}, tapped=None, inputs=[]), keeper))
        sample.measures += layer_measures(keepers, structure, unit)
        sample.measures += parameter_measures(
            keepers, structure, arrivals, unit, backward.product_dtype
        )
