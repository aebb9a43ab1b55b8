"""Wraps functions for a while, where PyTorch has no hook."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

#: Calls a function of ours. An error in it ends the recording, and not the training.
Guard = Callable[..., Any]


def wrap(
    stack: ExitStack,
    owner: object,
    name: str,
    wrapper: Callable[..., object],
    imported_too: bool = False,
) -> None:
    """Until the stack is closed, `owner.name(...)` is `wrapper(original, ...)`.

    With `imported_too`, also in the modules that have imported it by that name.
    """
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    owners = [owner]
    if imported_too:
        modules = list(sys.modules.values())
        owners = [each for each in modules if getattr(each, "__dict__", {}).get(name) is original]
    for each in owners:
        setattr(each, name, wrapped)
        stack.callback(setattr, each, name, original)


def wrap_function_apply(stack: ExitStack, wrapper: Callable[..., object]) -> None:
    """Until the stack is closed, `F.apply(...)` is `wrapper(original, F, ...)` for every autograd
    Function F, unless it is being compiled."""
    owner = torch.autograd.Function
    earlier = vars(owner)["apply"]
    is_open = [True]

    def original(
        function: type[torch.autograd.Function], *arguments: Any, **keywords: Any
    ) -> object:
        return earlier.__get__(None, function)(*arguments, **keywords)

    def apply(function: type[torch.autograd.Function], *arguments: Any, **keywords: Any) -> object:
        if torch.compiler.is_compiling() or not is_open:  # a script may keep `F.apply`
            return original(function, *arguments, **keywords)
        return wrapper(original, function, *arguments, **keywords)

    owner.apply = classmethod(apply)
    stack.callback(setattr, owner, "apply", earlier)
    stack.callback(is_open.clear)
