"""The tensors of base's step, under head's names and in its shapes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ...capture.step import Step
from ..arithmetic import excess_rounding
from .matching import Matching


def tensors_of(
    step: Step,
    matching: Matching,
    head: Mapping[str, Mapping[str, Any]],
    given: Mapping[Any, Any],
    before: Mapping[Any, Any],
    mapped: bool,
) -> Iterator[tuple[str, Any]]:
    """`given` are the weights that base was given, and `before` those that it updated."""
    wanted = [
        each for each in matching.tensors if set(matching.sources_of(each)) & head["updated"].keys()
    ]
    zeros = {name: torch.zeros(()).expand(each.shape) for name, each in head["updated"].items()}

    def gradient(each: Any) -> Any:
        return step.gradient_of(each)

    def applied(each: Any) -> Any:
        found = step.updates[each].applied if each in step.updates else None
        return gradient(each) if found is None else found

    def start(each: Any) -> Any:
        return step.updates[each].weights if each in step.updates else each.detach()

    def change(each: Any) -> Any:
        # The judge knows how often the optimizers that it has a formula for round the weights.
        is_unknown = each in step.updates and step.updates[each].settings["name"] == "other"
        excess = excess_rounding(each) if is_unknown else 0
        return each.detach().double() - before.get(each, each.detach()) + excess

    kinds: dict[str, Callable[[Any], Any]] = {"grad": gradient, "change": change}
    if any(not step.raw[each].equal(gradient(each)) for each in wanted if each in step.raw):
        kinds["raw_grad"] = lambda each: step.raw.get(each, gradient(each))
    if any(not applied(each).equal(gradient(each)) for each in wanted):
        kinds["applied_grad"] = applied
    if any(not start(each).equal(given[each]) for each in wanted if each in given):
        kinds["weights"] = start
    rests = {
        "change": {
            name: each.double() - head["weights"][name] for name, each in head["updated"].items()
        }
        if mapped
        else zeros,
        "weights": {name: head["weights"][name] for name in zeros},
    }
    for kind, value_of in kinds.items():
        values = matching.to_head({each: value_of(each) for each in wanted}, rests.get(kind, zeros))
        yield from ((f"{kind}/{name}", each) for name, each in values.items())
