"""Keeps the calls of autograd Functions, the only places where a backward is written by hand."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._python_dispatch import _disable_current_modes

from ...support import models
from ...support.call_sites import call_site
from ...support.formats import roundoff
from ...support.patching import Guard, wrap_function_apply
from ...support.ranks import alone
from ...trace.measures import Tokens
from ..terms import FUSED_MARK, Reduction
from .taps import kept

_MOST_SHAPES = 4  # of one Function in one module, in a step
_TRUSTED = ("torch.", "deepspeed.", "transformers.", "twinstep.")
_OF_CUSTOM_OPERATORS = "torch._library."


@dataclass(eq=False)
class FunctionCall:
    function: type[torch.autograd.Function]
    model: torch.nn.Module | None  # None outside a pass
    path: str
    tokens: Tokens | None
    args: list[Any]  # its tensors are copies on the host
    kwargs: dict[str, object]
    device: torch.device
    autocast: torch.dtype | None
    #: The arguments that need a gradient, each with whether it is a parameter.
    tracked: dict[int, bool]
    site: str  # validation calls from other lines, perhaps with another reduction and no backward
    #: for each output; empty until backward
    cotangents: list[torch.Tensor | None] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.function.__name__).removeprefix("GeneratedBackwardFor_")


def is_written_by_hand(function: type[torch.autograd.Function]) -> bool:
    origin = function.__module__
    return origin.startswith(_OF_CUSTOM_OPERATORS) or not origin.startswith(_TRUSTED)


class FunctionWatch:
    def __init__(
        self,
        stack: ExitStack,
        guard: Guard,
        place: Callable[[], tuple[torch.nn.Module | None, str, Tokens | None] | None],
    ) -> None:
        """`place()` is the model that is running, a module's path and the tokens; or None."""
        self._guard, self._place = guard, place
        self._calls: list[FunctionCall] = []
        self._seen: set[tuple[object, ...]] = set()
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._reductions: dict[tuple[type, str], Reduction | None] = {}
        self._in_backward: FunctionCall | None = None
        wrap_function_apply(stack, self._apply)

    def take(self) -> list[FunctionCall]:
        calls, self._calls, self._seen, self._counts = self._calls, [], set(), Counter()
        return [each for each in calls if each.cotangents]

    def _apply(
        self,
        original: Callable[..., object],
        function: type[torch.autograd.Function],
        *args: Any,
        **kwargs: Any,
    ) -> object:
        if not torch.is_grad_enabled() or not is_written_by_hand(function):
            return original(function, *args, **kwargs)
        site = call_site()
        call = self._guard(self._keep, function, args, kwargs, site)
        with ExitStack() as stack:
            if call is not None and any(map(callable, args)):
                stack.enter_context(
                    register_module_forward_pre_hook(partial(self._see_module, call))
                )
            output = original(function, *args, **kwargs)
        if call is not None:
            self._guard(self._await_gradient, call, output)
        if torch.is_tensor(first := output[0] if isinstance(output, tuple) else output):
            self._guard(self._mark_reduction, (function, site), first, args)
        return output

    def _see_module(self, call: FunctionCall, module: torch.nn.Module, _: object) -> None:
        if any(True for _ in chain(module.parameters(), module.buffers())):
            self._forget(call)

    def before_inner_backward(self) -> None:
        self._forget(self._in_backward)

    def _forget(self, call: FunctionCall | None) -> None:
        """It is a checkpoint: it runs a part of the model, and has autograd derive that."""
        self._calls = [each for each in self._calls if each is not call]

    def _await_gradient(self, call: FunctionCall, output: object) -> None:
        def enter(gradients: Sequence[torch.Tensor | None]) -> None:
            self._in_backward = call
            with _disable_current_modes():
                call.cotangents = [None if each is None else kept(each) for each in gradients]

        def leave(*_: object) -> None:
            self._in_backward = None

        nodes = (each.grad_fn for _, each in models.tensors_in(output))
        if (node := next((each for each in nodes if each is not None), None)) is not None:
            node.register_prehook(enter)
            node.register_hook(leave)

    def _mark_reduction(
        self, kind: tuple[type, str], loss: torch.Tensor, args: Sequence[object]
    ) -> None:
        """A fused loss hides its reduction, so that is found by giving it its batch twice."""
        if loss.numel() > 1 or loss.grad_fn is None:
            return
        call = next((each for each in self._calls if (each.function, each.site) == kind), None)
        if call is not None and kind not in self._reductions:
            self._reductions[kind] = _reduction_of(call)
        if (reduction := self._reductions.get(kind)) is not None:
            loss.grad_fn.metadata[FUSED_MARK] = reduction, _terms_in(_batch_in(args).values())

    def _keep(
        self,
        function: type[torch.autograd.Function],
        args: Sequence[Any],
        kwargs: dict[str, object],
        site: str,
    ) -> FunctionCall | None:
        tensors = {i: each for i, each in enumerate(args) if torch.is_tensor(each)}
        plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in tensors.values())
        tracked = {i: _is_weight(each) for i, each in tensors.items() if each.requires_grad}
        if not tracked or not plain or torch._C._are_functorch_transforms_active():
            return None
        if (place := self._place()) is None:
            return None
        kind = function, *place[:2], site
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
            FunctionCall(
                function, *place, copies, models.copied(kwargs), device, autocast, tracked, site
            )
        )
        return self._calls[-1]


def _batch_in(args: Sequence[object]) -> dict[int, torch.Tensor]:
    """The arguments that have the rows of the first one that is no weight."""
    tensors = {
        i: each
        for i, each in enumerate(args)
        if isinstance(each, torch.Tensor) and each.dim() and not _is_weight(each)
    }
    return {i: each for i, each in tensors.items() if len(each) == len(tensors[min(tensors)])}


def _terms_in(batch: Collection[torch.Tensor]) -> int:
    """Its targets that are not ignored, or else its rows."""
    targets = (int((each >= 0).sum()) for each in batch if each.dtype == torch.long)
    return next(targets, len(next(iter(batch), ())))


def _reduction_of(call: FunctionCall) -> Reduction | None:
    batch = {i for i in _batch_in(call.args) if not call.tracked.get(i)}

    def loss_of(times: int) -> float:
        args = [
            torch.cat([each] * times if i in batch else [each]).to(call.device)
            if isinstance(each, torch.Tensor) and each.dim()
            else each
            for i, each in enumerate(call.args)
        ]
        output = call.function.apply(*args, **call.kwargs)
        return float(output[0] if isinstance(output, tuple) else output)

    with suppress(Exception), torch.no_grad(), alone(), torch.random.fork_rng(devices=[]):
        ratio = loss_of(2) / loss_of(1)  # the user's code may raise anything
        unit = 4 * max(roundoff(call.args[i].dtype) for i in call.tracked)
        return "mean" if abs(ratio - 1) <= unit else "sum" if abs(ratio - 2) <= 2 * unit else None
    return None


def _is_weight(tensor: torch.Tensor) -> bool:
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
