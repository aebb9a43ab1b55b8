"""Checks a hand-written backward that talks to other ranks, such as a gather's. All ranks run it
together, and the two sides of `differences.py`'s equation are summed over them."""

import math
from contextlib import suppress

import torch

from ...capture.modules.functions import FunctionCall
from ...capture.modules.listener import Heard
from ...support.formats import roundoff
from ...support.ranks import TalksToRanks, alone, from_every_rank, world_size
from ...trace.measures import Measure
from .differences import DIRECTIONS, LEAST_ROUNDOFF, TELLING_STEP, Function, widest


def _talks_to_ranks(call: FunctionCall) -> bool:
    args = [
        each.to(call.device, copy=True) if torch.is_tensor(each) else each for each in call.args
    ]
    with suppress(Exception), alone(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            call.function.apply(*args, **call.kwargs)
        except TalksToRanks:
            return True
    return False


def _measure(call: FunctionCall, function: Function, index: int, heard: Heard) -> None:
    slopes = function.slopes(index, TELLING_STEP, [1] * DIRECTIONS)
    given = [each.double().sum().item() for each in call.cotangents if each is not None]
    every = from_every_rank((slopes, given))
    claimed, found, noise = (
        sum(getattr(each, key) for each, _ in every) for key in ("claimed", "found", "noise")
    )
    unit = max(LEAST_ROUNDOFF, *(roundoff(call.args[i].dtype) for i in call.tracked))
    size = math.hypot(*(each.size for each, _ in every))

    def rms(values: torch.Tensor) -> float:
        return float(values.square().mean().sqrt())

    # Where every rank computes the same loss, the sum has counted that once for each.
    is_shared = all(theirs == given for _, theirs in every)
    if is_shared and rms(claimed - found / len(every)) < rms(claimed - found):
        found = found / len(every)
        heard.notices.add(
            f"all ranks compute one loss through {call.name}, whose backward counts it once; "
            "a mean over the ranks divides the gradient by their number, which is taken as meant"
        )
    squares = float(found.square().sum())
    measure = Measure(
        call.name,
        "backward",
        f"gradient of argument {index + 1} of {call.name}, over all ranks",
        "finite_differences",
        error=rms(claimed - found),
        noise=rms(noise),
        size=size,
        roundoff=unit,
        scale_error=float((claimed * found).sum()) / squares - 1 if squares else 0,
    )
    heard.whole.append(measure)


def check_across_ranks(heard: Heard) -> None:
    """Every rank calls this together. It takes those calls out of `heard.functions`."""
    if world_size() == 1:
        return
    calls = [each for each in heard.functions if each.model is None and _talks_to_ranks(each)]
    first = {each.name: each for each in reversed(calls)}
    shapes = {name: tuple(each.tracked) for name, each in first.items()}
    every = from_every_rank(shapes)
    for name in sorted(first):
        if all(theirs.get(name) == shapes[name] for theirs in every):
            function = widest(first[name])
            for index in first[name].tracked:
                _measure(first[name], function, index, heard)
            heard.functions = [each for each in heard.functions if each.name != name]
