"""Runs the subject's own code once more, to see what reaches what. It leaves the model as it is."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch.utils._pytree import tree_map_only

from ...capture.evidence import Use
from ...support import models
from ...support.borrowing import borrowed
from ...support.generators import GeneratorStates
from ...support.ranks import alone

Forward = Callable[[tuple[object, ...], Mapping[str, object]], dict[str, torch.Tensor]]
#: Of a tensor, or of a gradient: None unless something is wrong with it.
Finding = Callable[[torch.Tensor], object]


@contextmanager
def probing(module: torch.nn.Module, use: Use) -> Iterator[Forward]:
    """Yields what calls it as in that pass, and gives its outputs. Hooks go away afterwards."""
    states, device = GeneratorStates.now(), next(module.parameters()).device

    def forward(args: tuple[object, ...], kwargs: Mapping[str, object]) -> dict[str, torch.Tensor]:
        args, kwargs = models.copied((args, dict(kwargs)), lambda each: each.to(device))
        with torch.autocast(device.type, use.autocast, enabled=use.autocast is not None):
            return dict(models.tensors_in(module(*args, **kwargs)))

    try:
        with alone(), borrowed(module), torch.enable_grad():
            for each, training in zip(module.modules(), use.modes, strict=False):
                each.training = training
            yield forward
    finally:
        states.restore()


@dataclass
class Crossing:
    """What was found at the two ends of one call, in its values and in their gradients."""

    path: str
    module: torch.nn.Module
    found: dict[tuple[str, str], object] = field(default_factory=dict)

    def begins(self, direction: str) -> object:
        """What it gave on in that direction, if it was given nothing of the kind."""
        given, gave = ("in", "out") if direction == "forward" else ("out", "in")
        is_clean = self.found.get((direction, given)) is None
        return self.found.get((direction, gave)) if is_clean else None


def _own_view(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad else tensor


def watch_crossings(
    module: torch.nn.Module, in_values: Finding, in_gradients: Finding
) -> list[Crossing]:
    """Within `probing`. The list grows by each call once it has ended, so inner ones come first."""
    ended: list[Crossing] = []
    begun: list[Crossing] = []

    def note(crossing: Crossing, key: tuple[str, str], find: Finding, tensor: torch.Tensor) -> None:
        if tensor is not None and crossing.found.get(key) is None:
            crossing.found[key] = find(tensor.detach())

    def see(crossing: Crossing, side: str, value: object) -> None:
        for _, each in models.tensors_in(value):
            if each.is_floating_point() and each.layout == torch.strided:
                note(crossing, ("forward", side), in_values, each)
                if each.requires_grad:
                    each.register_hook(partial(note, crossing, ("backward", side), in_gradients))

    def enter(path: str, called: torch.nn.Module, *arguments: object) -> object:
        # A view gets only this call's part of the gradient, and not a residual connection's.
        arguments = tree_map_only(torch.Tensor, cache(_own_view), arguments)
        begun.append(Crossing(models.plain_name(path), called))
        see(begun[-1], "in", arguments)
        return arguments

    def leave(_: object, __: object, output: object) -> None:
        ended.append(begun.pop())
        see(ended[-1], "out", output)

    for path, each in module.named_modules():
        each.register_forward_pre_hook(partial(enter, path), with_kwargs=True)
        each.register_forward_hook(leave, always_call=True)
    return ended


def first_to_begin(crossings: list[Crossing], direction: str) -> Crossing | None:
    """The innermost of the first calls in that direction."""
    begins = [each for each in crossings if each.begins(direction) is not None]
    if direction == "forward":
        return next(iter(begins), None)
    modules = {each.module for each in begins}
    innermost = (e for e in reversed(begins) if len(modules.intersection(e.module.modules())) == 1)
    return next(innermost, None)
