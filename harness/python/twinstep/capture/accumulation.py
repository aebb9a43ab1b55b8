"""Follows the parameters' gradients from the first backward of a step to its update."""

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from ..support.models import hook_first
from ..support.operators import hang_mode, take_mode_off
from ..support.ranks import world_size
from .changes import Change, ChangeWatch, History
from .layouts.parts import is_flat, local
from .sampling.elements import Elements
from .step import Step, Tensors, fingerprint


def holds_gradient(tensor: torch.Tensor) -> bool:
    return tensor.grad is not None and _has_values(tensor.grad)


def _has_values(gradient: torch.Tensor) -> bool:
    """`any` reads on after it has found one, so the first row is asked first."""
    dense = torch.atleast_1d(local(gradient).to_dense())
    return bool(dense[:1].any() or dense.any())


class Accumulation:
    def __init__(self) -> None:
        self.watch = ChangeWatch()
        self._spent: set[torch.Tensor] = set()  # whose gradient an optimizer has stepped with
        # Of the tensors with hooks of the script's own: the sum of what those were given and did.
        self._before_hooks: Tensors = {}
        self._by_hooks: dict[torch.Tensor, tuple[Change, ...]] = {}

    def note_update(self, stepped: Iterable[torch.Tensor]) -> None:
        self._spent |= set(stepped)

    def before_backward(
        self, stack: ExitStack, step: Step, groups: Sequence[Sequence[torch.Tensor]]
    ) -> None:
        """`groups` has each optimizer's tensors, if their gradients can be seen."""
        parameters = [each for group in groups for each in group]
        if not any(map(is_flat, parameters)):
            self._see_what_is_left(step, groups)
        if not step.backwards:
            self._before_hooks, self._by_hooks = {}, {}
        step.fingerprints.append(fingerprint(parameters, step.copies))
        for each in parameters:
            if each._backward_hooks and world_size() == 1:
                self._watch_hooks(stack, step, each)

    def _see_what_is_left(self, step: Step, groups: Sequence[Sequence[torch.Tensor]]) -> None:
        holding = {each for group in groups for each in group if holds_gradient(each)}
        self._spent &= holding
        emptied = [
            group
            for group in groups
            if holding.isdisjoint(group)
            and any(_has_values(step.raw[t]) for t in group if t in step.raw)
        ]
        if emptied and holding <= self._spent:
            step.discarded += len(step.backwards)
            step.backwards, step.fingerprints = [], []
        for tensor in (each for group in emptied for each in group):
            step.carried.pop(tensor, None)
            for backward in step.backwards:
                backward.direct.pop(tensor, None)
                backward.arrivals.pop(tensor, None)
                for use in backward.uses:
                    use.dropped.add(tensor)
        if not step.backwards:
            step.carried, step.spent = (
                {each: step.copies.of_gradient(each) for each in holding},
                set(self._spent),
            )
            return
        histories = {self._constant_on(each) for each in holding}
        if len(histories) == 1 and (factor := histories.pop()) is not None:  # a running mean
            for backward in step.backwards:
                backward.factor *= factor

    def _constant_on(self, parameter: torch.Tensor) -> float | None:
        history = self.watch.take(parameter.grad)
        if history is None or any(each.kind != "constant" for each in history.changes):
            return None
        return math.prod(each.factor for each in history.changes)

    def _watch_hooks(self, stack: ExitStack, step: Step, parameter: torch.Tensor) -> None:
        """A hook on a parameter may clip, so its operators are followed too."""
        watch = ChangeWatch()

        def enter(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                arrived = step.copies.gradient(parameter, gradient)
                self._before_hooks[parameter] = self._before_hooks.get(parameter, 0) + arrived
                watch.begin([(gradient, None)])
                hang_mode(watch)

        def leave(gradient: torch.Tensor | None) -> None:
            take_mode_off(watch)
            history = None if gradient is None else watch.take(gradient)
            if history is not None and any(each.kind != "constant" for each in history.changes):
                self._by_hooks[parameter] = tuple(
                    Change("clipping") if each.kind == "cut" else each for each in history.changes
                )

        hook_first(stack, parameter, enter)
        stack.callback(parameter.register_hook(leave).remove)

    def after_backward(
        self, step: Step, parameters: Sequence[torch.Tensor], leaves: Collection[torch.Tensor]
    ) -> None:
        """`leaves` are the graph's, from which a script may copy gradients to master weights."""
        step.after_backward(parameters)
        every = dict.fromkeys([*leaves, *parameters])
        gradients = ((each.grad, step.raw.get(each)) for each in every if each.grad is not None)
        self.watch.begin(gradients, whole=not isinstance(step.copies, Elements))
        if isinstance(step.copies, Elements) and step.backwards:
            step.backwards[-1].held = {
                key: float(step.copies.digest(key, each).norms[0]) for key, each in step.raw.items()
            }

    def take(self, step: Step, parameters: Iterable[torch.Tensor]) -> None:
        """Before each clipping by PyTorch, and before the update."""
        for each in parameters:
            if each.grad is None:
                continue
            is_sampled = isinstance(step.copies, Elements)
            like_copy = partial(step.copies.gradient, each) if is_sampled else None
            history = self.watch.take(each.grad, like_copy)
            if is_sampled and history is not None and history.first is not None:  # unchanged
                step.gradient.setdefault(each, history.first)
            if each not in step.histories and each in self._by_hooks and history is not None:
                changes = (*self._by_hooks[each], *history.changes)
                history = History(changes, self._before_hooks[each])
            step.histories.setdefault(each, []).append(history)
