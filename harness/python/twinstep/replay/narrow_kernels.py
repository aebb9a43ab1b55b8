"""Lets a run in fp64 pass through a hand-written kernel that has none."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..capture.modules.functions import is_written_by_hand
from ..support import models
from ..support.operators import is_float
from ..support.patching import wrap_function_apply


class _Narrowed(torch.autograd.Function):  # type: ignore[misc]
    """Calls `apply` on tensors in `dtype`, forward and backward, and widens the results."""

    @staticmethod
    def forward(
        context: Any, apply: Callable[..., object], dtype: torch.dtype, *args: Any
    ) -> object:
        with _disable_current_modes(), torch.enable_grad():
            context.leaves = [
                each.detach().to(dtype).requires_grad_(each.requires_grad)
                if is_float(each)
                else each
                for each in args
            ]
            output = apply(*(each.clone() if is_float(each) else each for each in context.leaves))
            context.outputs = output if isinstance(output, tuple) else (output,)
            wide = tuple(
                each.detach().double() if is_float(each) else each for each in context.outputs
            )
        return wide if isinstance(output, tuple) else wide[0]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        with _disable_current_modes():
            pairs = [
                (each, g.to(each.dtype))
                for each, g in zip(context.outputs, gradients, strict=True)
                if _is_tracked(each)
            ]
            outputs, given = zip(*pairs, strict=True)
            tracked = list(filter(_is_tracked, context.leaves))
            found = iter(
                torch.autograd.grad(outputs, tracked, given, retain_graph=True, allow_unused=True)
            )
            own = [next(found) if _is_tracked(each) else None for each in context.leaves]
            return None, None, *(None if each is None else each.double() for each in own)


def _is_tracked(value: object) -> bool:
    return bool(isinstance(value, torch.Tensor) and value.requires_grad)


def narrow_where_needed(stack: ExitStack) -> None:
    """A Function that raises is called in the widest format that it takes."""

    def apply(
        original: Callable[..., object],
        function: type[torch.autograd.Function],
        *args: Any,
        **kwargs: Any,
    ) -> object:
        try:
            return original(function, *args, **kwargs)
        except Exception:  # the user's code may raise anything
            is_kernel = is_written_by_hand(function) and not any(map(callable, args))
            for dtype in (torch.float32, *models.NARROW) if is_kernel else ():
                try:
                    return original(
                        _Narrowed, lambda *own: original(function, *own, **kwargs), dtype, *args
                    )
                except Exception:
                    continue
            raise

    wrap_function_apply(stack, apply)
