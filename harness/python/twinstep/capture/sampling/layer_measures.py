"""Holds the modules that Twinstep defines against those definitions, once backward has run and
before any weight changes."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from ...support.formats import roundoff
from ...trace.measures import Measure, Tokens
from ..evidence import Use
from ..modules.taps import Call, total
from ..options import CannotSample, NotByToken
from .keeper import SampledKeeper, Seen
from .kinds import Kind
from .layers import Expected, Layer, Parameters, Rows, noise_of
from .structure import Structure


def layer_measures(
    keepers: Sequence[SampledKeeper], structure: Structure, unit: float
) -> Iterator[Measure]:
    """One layer's weights are whole at a time, on all ranks together."""
    calls: dict[torch.nn.Module, list[tuple[SampledKeeper, Call, Layer]]] = {}
    for keeper in keepers:
        for call, seen in keeper.seen.items():
            if seen.kind is not None and seen.layer is not None:
                calls.setdefault(seen.module, []).append((keeper, call, seen.layer))
    for module in filter(structure.kind, structure.model.modules()):
        if module not in calls and not structure.weights.sharded:
            continue
        weights = structure.weights.read_all(module)
        for keeper, call, layer in calls.get(module, ()):
            tokens = keeper.rows.tokens if keeper.seen[call].by_token else None
            yield from _on_rows(call, layer, weights, tokens, unit)
            keeper.expect(module, layer.on_all(weights))


def _on_rows(
    call: Call, layer: Layer, weights: Parameters, tokens: Tokens | None, unit: float
) -> Iterator[Measure]:
    def gradient(key: str) -> torch.Tensor:
        return total(call.gradients.get(key, ()), call.values[key]).flatten(0, -2)

    inputs = [key for key in call.values if key.startswith("in")]
    rows = Rows(
        [call.values[key].flatten(0, -2) for key in inputs],
        [gradient(key) if key in call.gradients else None for key in inputs],
        call.values["out"].flatten(0, -2),
        gradient("out"),
    )
    for quantity, found, truth, noise_run in layer.on_rows(weights, rows):
        direction = "forward" if quantity == "output" else "backward"
        measure = Measure(call.path, direction, quantity, roundoff=unit)
        measure.set_distances(found, truth.cpu(), [noise_run.cpu()], tokens)
        yield measure


def fused_head_measures(keeper: SampledKeeper, structure: Structure, use: Use) -> list[Measure]:
    """It also adds the head's call to the taps, so that the twin shows whether the library's logits
    are more than that layer's output."""
    assert keeper.fused is not None
    fused, head, root = keeper.fused, keeper.fused.head, keeper.taps.root
    if use.known is None:
        raise CannotSample("the model gives no logits, and its loss is not known")
    weights, by_token = structure.weights.read_all(head), use.head == "log_probs"
    key = next(each for each in root.children[0].values if each.startswith("out"))
    hidden, terms = root.children[0].values[key], root.children[0].gradients.get(key, [])
    gradient = total(terms, hidden)
    logits, measures = fused.on_rows(weights, use.known, keeper.rows, gradient, by_token)
    trained = [key for key, each in structure.weights.of(head).items() if each.requires_grad]
    if trained or not by_token:
        value, parts = fused.on_all(weights, use.known)
        measures.append(value)
        keeper.expect(head, ((key, parts[key]) for key in trained))

    path = structure.paths[head]
    call = Call(path, values={"in.0": hidden, "out": logits}, gradients={"in.0": terms})
    call.judged, root.values["out.logits"] = False, logits
    root.children.append(call)
    keeper.seen[call] = Seen(head, Kind("linear"))
    return measures


def parameter_measures(
    keepers: Sequence[SampledKeeper],
    structure: Structure,
    arrivals: Mapping[torch.Tensor, torch.Tensor],
    unit: float,
    working: torch.dtype,
) -> Iterator[Measure]:
    """`arrivals` are the sketches of what backward gave each parameter, and then its norm."""
    if undefined := sorted(set().union(*(each.undefined for each in keepers))):
        raise NotByToken(f"Twinstep has no formula for the gradient of {undefined[0]}")
    hosted = {each for own in structure.hosts.values() for each in own}
    for parameter, name in structure.weights.names.items():
        parts = [one for each in keepers for one in each.expected.get(parameter, ())]
        arrival = arrivals.get(parameter)
        if parts:
            measure = Measure(
                name.rpartition(".")[0], "backward", "parameter's gradient", tensor=name
            )
            measure.roundoff = max(unit, roundoff(structure.weights.outline(parameter).dtype))
            _compare(measure, parts, arrival)
            if working == torch.float16:  # each element may underflow
                measure.noise += 2**-25 * math.sqrt(parameter.numel())
            yield measure
        elif parameter not in hosted and arrival is not None and arrival.any():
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
