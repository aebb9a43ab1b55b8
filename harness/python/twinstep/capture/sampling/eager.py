"""Taps would change a compiled model's graph. So its sampled pass is repeated eagerly, that is
tapped, and the compiled gradient is held against the eager one."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from ...support import models
from ...support.borrowing import borrowed
from ...support.formats import nudged
from ...support.ranks import alone
from ...trace.measures import Measure
from ..modules.listener import Listener
from ..modules.taps import Keeper
from ..passes import Pass, PassWatch, begin_pass
from .keeper import SampledKeeper
from .sketches import arrival_of
from .structure import Structure

Arrivals = dict[
    torch.Tensor, torch.Tensor
]  # by parameter: its gradient's sketch, and then its norm
Cotangents = Mapping[Pass, Mapping[str, torch.Tensor]]


class EagerRuns:
    def __init__(self, structure: Structure, passes: PassWatch, listener: Listener) -> None:
        self._structure, self._passes, self._listener = structure, passes, listener

    def tapped(self, cotangents: Cotangents, keepers: Sequence[SampledKeeper]) -> Arrivals:
        with self._on_stand_ins() as arrivals:
            for (first, gradients), keeper in zip(cotangents.items(), keepers, strict=True):
                self._run(first, gradients, keeper)
        return arrivals

    def nudged(self, cotangents: Cotangents, working: torch.dtype) -> Arrivals:
        """A last bit of the embeddings makes all later roundings fall anew, as a compiler does."""

        def nudge(_: object, __: object, output: torch.Tensor) -> torch.Tensor:
            return output + (nudged(output.detach(), working, seed=0) - output.detach())

        with self._on_stand_ins() as arrivals:
            self._structure.model.get_input_embeddings().register_forward_hook(nudge)
            for first, gradients in cotangents.items():
                self._run(first, gradients, None)
        return arrivals

    @contextmanager
    def _on_stand_ins(self) -> Iterator[Arrivals]:
        """No gradient outlives its sketch."""
        arrivals: Arrivals = {}

        def take(held: torch.Tensor, leaf: torch.Tensor) -> None:
            arrivals[held], leaf.grad = arrivals.get(held, 0) + arrival_of(leaf.grad), None

        with borrowed(self._structure.model) as leaves, alone(), torch.enable_grad():
            for leaf, name in {each: name for name, each in leaves.items()}.items():
                if leaf.requires_grad:
                    held = self._structure.weights.named[models.plain_name(name)]
                    leaf.register_post_accumulate_grad_hook(partial(take, held))
            yield arrivals

    def _run(
        self, first: Pass, gradients: Mapping[str, torch.Tensor], keeper: Keeper | None
    ) -> None:
        model, listener = first.module, self._listener
        device, autocast = next(model.parameters()).device.type, first.autocast
        again = begin_pass(model, first.args, first.kwargs, sampled=True)
        with again.watching, listener.eagerly(keeper), self._passes.paused(listening=True):
            with torch.autocast(device, autocast, enabled=autocast is not None):
                listener.begin(again)
                output = model.forward(*again.args, **again.kwargs)
                listener.end(again, output)
            outputs = dict(models.tensors_in(output))
            roots, given = [outputs[key] for key in gradients], list(gradients.values())
            with listener.in_backward([again], roots, given, autocast or torch.float32):
                torch.autograd.backward(roots, given)


def compiled_measures(
    structure: Structure,
    compiled: Arrivals,
    runs: tuple[Arrivals, Arrivals],
    of_layers: Sequence[Measure],
    unit: float,
) -> Iterator[Measure]:
    """`runs` are the eager and the nudged one. `of_layers` has the noise of each layer's own sum,
    which may lean the same way in both."""
    own = {each.tensor: each for each in of_layers if each.tensor and each.size}
    measures = []
    for parameter in dict.fromkeys([*runs[0], *compiled]):
        name = structure.weights.names[parameter]
        like = torch.zeros_like(runs[0].get(parameter, compiled.get(parameter)))
        found, eager, other = (each.get(parameter, like)[:-1] for each in (compiled, *runs))
        measure = Measure(name.rpartition(".")[0], "backward", "compiled gradient", tensor=name)
        measure.roundoff = unit
        measure.set_distances(found, eager, [other], None)
        measures.append(measure)
    # One sample of a tensor's noise may be small by chance, so it gets at least the typical share.
    typical = statistics.median([each.noise / each.size for each in measures if each.size] or [0])
    for each in measures:
        layer = own.get(each.tensor)
        of_its_sum = 0 if layer is None else layer.noise / layer.size
        each.noise = math.hypot(max(each.noise, typical * each.size), of_its_sum * each.size)
        each.scale_noise = max(each.scale_noise, 0 if layer is None else layer.scale_noise)
        yield each
