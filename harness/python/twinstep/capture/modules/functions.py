"""Keeps the calls of autograd Functions, the only places where a backward is written by hand."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...support import models
from ...support.patching import Guard, wrap_function_apply
from ...trace.measures import Tokens
from ..passes import random_state
from .taps import kept

_MOST_SHAPES = 4  # of one Function in one module, in a step
_TRUSTED = ("torch.", "deepspeed.", "transformers.", "twinstep.")
_OF_CUSTOM_OPERATORS = "torch._library."


@dataclass(eq=False)
class FunctionCall:
    function: Any
    model: Any  # None outside a pass
    path: str
    tokens: Tokens | None
    args: list[Any]  # its tensors are copies on the host
    kwargs: dict[str, Any]
    device: Any
    autocast: Any
    #: The arguments that need a gradient, each with whether it is a parameter.
    tracked: dict[int, bool]
    cotangents: list[Any] = field(default_factory=list)  # for each output; empty until backward
    drew_random_numbers: bool = False

    @property
    def name(self) -> str:
        return str(self.function.__name__).removeprefix("GeneratedBackwardFor_")


def is_written_by_hand(function: Any, args: Sequence[Any]) -> bool:
    """One that is given code to run, as a checkpoint is, has autograd derive that."""
    origin = function.__module__
    ours = origin.startswith(_OF_CUSTOM_OPERATORS) or not origin.startswith(_TRUSTED)
    return ours and not any(map(callable, args))


class FunctionWatch:
    def __init__(
        self,
        stack: ExitStack,
        guard: Guard,
        place: Callable[[], tuple[Any, str, Tokens | None] | None],
    ) -> None:
        """`place()` is the model that is running, a module's path and the tokens; or None."""
        self._guard, self._place = guard, place
        self._calls: list[FunctionCall] = []
        self._seen: set[Any] = set()
        self._counts: Counter[Any] = Counter()
        wrap_function_apply(stack, self._apply)

    def take(self) -> list[FunctionCall]:
        calls, self._calls, self._seen, self._counts = self._calls, [], set(), Counter()
        return [each for each in calls if each.cotangents]

    def _apply(self, original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or not is_written_by_hand(function, args):
            return original(function, *args, **kwargs)
        call = self._guard(self._keep, function, args, kwargs)
        before = [] if call is None else random_state()
        output = original(function, *args, **kwargs)
        if call is not None:
            call.drew_random_numbers = not all(map(torch.equal, before, random_state()))
            self._guard(_await_gradient, call, output)
        return output

    def _keep(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> FunctionCall | None:
        tensors = {i: each for i, each in enumerate(args) if torch.is_tensor(each)}
        plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in tensors.values())
        tracked = {i: _is_weight(each) for i, each in tensors.items() if each.requires_grad}
        if not tracked or not plain or torch._C._are_functorch_transforms_active():
            return None
        if (place := self._place()) is None:
            return None
        kind = function, *place[:2]
        shapes = kind, *(each.shape for each in tensors.values())
        if shapes in self._seen or self._counts[kind] >= _MOST_SHAPES:
            return None
        self._seen.add(shapes)
        self._counts[kind] += 1
        device = tensors[next(iter(tracked))].device
        autocast = (
            torch.get_autocast_dtype(device.type)
            if torch.is_autocast_enabled(device.type)
            else None
        )
        with _disable_current_modes():
            copies = [
                kept(each) if i in tensors else models.copied(each) for i, each in enumerate(args)
            ]
        self._calls.append(
            FunctionCall(function, *place, copies, models.copied(kwargs), device, autocast, tracked)
        )
        return self._calls[-1]


def _is_weight(tensor: Any) -> bool:
    node = tensor.grad_fn
    while (
        node is not None
        and len(node.next_functions) == 1
        and node.name().startswith(("ToCopy", "TBack", "View"))
    ):
        node = node.next_functions[0][0]
    return isinstance(
        tensor if node is None else getattr(node, "variable", None), torch.nn.Parameter
    )


def _await_gradient(call: FunctionCall, output: Any) -> None:
    def keep(gradients: Sequence[Any]) -> None:
        with _disable_current_modes():
            call.cotangents = [None if each is None else kept(each) for each in gradients]

    nodes = (each.grad_fn for _, each in models.tensors_in(output))
    if (node := next((each for each in nodes if each is not None), None)) is not None:
        node.register_prehook(keep)
