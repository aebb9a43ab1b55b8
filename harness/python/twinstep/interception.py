"""PyTorch has no hooks for clipping or loss scaling, so those functions are wrapped for a while."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import torch.nn.utils.clip_grad


def _wrap(stack: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    if original := getattr(owner, name, None):

        @functools.wraps(original)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        stack.enter_context(mock.patch.object(owner, name, wrapped))


def watch_clipping(stack: ExitStack, before_clip: Callable[[list[Any], float], None]) -> None:
    """Calls `before_clip(parameters, max_norm)` until the stack is closed."""

    def clip(original: Any, parameters: Any, max_norm: float, *rest: Any, **keywords: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        before_clip(parameters, float(max_norm))
        return original(parameters, max_norm, *rest, **keywords)

    _wrap(stack, torch.nn.utils, "clip_grad_norm_", clip)
    _wrap(stack, torch.nn.utils, "clip_grads_with_norm_", clip)
    # Since PyTorch 2.6 both call this, which also serves those who imported them by name.
    _wrap(stack, torch.nn.utils.clip_grad, "_clip_grads_with_norm_", clip)


def watch_loss_scaling(
    stack: ExitStack, optimizer: Any, before: Callable[[float], None], after: Callable[[], None]
) -> None:
    """Calls `before(scale)` and `after()` around a GradScaler's step, which may skip."""

    def step(original: Any, scaler: Any, stepped: Any, *rest: Any, **keywords: Any) -> Any:
        ours = optimizer is stepped or optimizer is getattr(stepped, "optimizer", None)
        if ours:
            before(scaler.get_scale())
        result = original(scaler, stepped, *rest, **keywords)
        if ours:
            after()
        return result

    _wrap(stack, torch.amp.GradScaler, "step", step)
