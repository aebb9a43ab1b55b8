"""Holds the modules that Twinstep defines against those definitions, once backward has run and
before any weight changes."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from ...support.formats import roundoff
from ...trace.measures import Measure, Tokens
from ..modules.taps import Call, total
from ..options import CannotSample
from .keeper import SampledKeeper
from .layers import Expected, Layer, noise_of


def row_measures(keeper: SampledKeeper, unit: float) -> Iterator[Measure]:
    for call, seen in keeper.seen.items():
        if seen.kind is not None and seen.layer is not None:
            yield from _on_rows(call, seen.layer, keeper.rows.tokens, unit)


def _on_rows(call: Call, layer: Layer, tokens: Tokens, unit: float) -> Iterator[Measure]:
    key = next((each for each in call.values if each.startswith("in")), "")
    x, y = call.values.get(key), call.values["out"]
    dy = total(call.gradients.get("out", ()), y)
    dx = total(call.gradients[key], x) if x is not None and key in call.gradients else None
    rows = [None if each is None else each.flatten(0, -2) for each in (x, y, dy, dx)]
    for side, truth, noise_run in layer.on_rows(*rows):
        names = ("forward", "output") if side == "out" else ("backward", "input's gradient")
        measure = Measure(call.path, *names, roundoff=unit)
        found = rows[1] if side == "out" else rows[3]
        measure.set_distances(found, truth.cpu(), [noise_run.cpu()], tokens)
        yield measure


def parameter_measures(
    keepers: Sequence[SampledKeeper],
    model: torch.nn.Module,
    arrivals: Mapping[torch.Tensor, torch.Tensor],
    unit: float,
    working: torch.dtype,
) -> Iterator[Measure]:
    """`arrivals` are the sketches of what backward gave each parameter, and then its norm."""
    if undefined := sorted(set().union(*(each.undefined for each in keepers))):
        raise CannotSample(f"Twinstep has no formula for the gradient of {undefined[0]}")
    for name, parameter in reversed(list(model.named_parameters())):
        parts = [one for each in keepers for one in each.expected.get(parameter, ())]
        arrival = arrivals.get(parameter)
        if parts:
            measure = Measure(
                name.rpartition(".")[0], "backward", "parameter's gradient", tensor=name
            )
            measure.roundoff = max(unit, roundoff(parameter.dtype))
            _compare(measure, parts, arrival)
            if working == torch.float16:  # each element may underflow
                measure.noise += 2**-25 * math.sqrt(parameter.numel())
            yield measure
        elif arrival is not None and arrival.any():
            raise CannotSample(f"{name} gets a gradient, and its module none")


def _compare(measure: Measure, parts: Sequence[Expected], arrival: torch.Tensor | None) -> None:
    truth, columns = sum(each.sketch for each in parts), parts[0].columns
    found = torch.zeros_like(truth) if arrival is None else arrival[:-1]
    found = found if columns is None or arrival is None else found[columns]
    measure.set_distances(found, truth, (), None)
    # The sketch of a gradient of low rank may be small by chance, and its noise is not.
    whole = 0 if columns is not None or arrival is None else float(arrival[-1])
    norm = min(max(whole, measure.size), 16 * measure.size)
    measure.noise = noise_of(parts, norm, measure.roundoff)
    measure.scale_noise = max(each.narrow_sum for each in parts)
