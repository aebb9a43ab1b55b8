"""Divides the time of the passes among the modules, each without those inside it."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import torch

from ..support import models
from ..support.patching import wrap
from .timeline import Timeline

_OUTSIDE = "-"


def takes_hooks(module: torch.nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def _eager_modules(module: torch.nn.Module, path: str) -> Iterator[tuple[str, torch.nn.Module]]:
    """A compiled module is timed as a whole."""
    yield path, module
    for name, child in () if models.is_compiled(module) else module.named_children():
        if takes_hooks(child):
            yield from _eager_modules(child, f"{path}.{name}")


class ModuleTimes:
    """A node of the backward graph belongs to the module that was running when it was made."""

    def __init__(self) -> None:
        self._timeline = Timeline()
        self._hooked: set[torch.nn.Module] = set()
        self._open: list[str] = []  # in forward, the innermost last
        self._running = _OUTSIDE
        # From each sequence number on, nodes are that module's.
        self._first_nodes: list[int] = []
        self._owners: list[str] = []
        wrap(ExitStack(), torch.autograd, "backward", self._backward)

    def follow(self, model: torch.nn.Module) -> None:
        own_name = type(models.unwrapped(model)).__name__
        prefix = own_name if self._hooked else ""
        for path, module in _eager_modules(model, prefix):
            if module not in self._hooked:
                self._hooked.add(module)
                name = models.plain_name(path) or own_name
                module.register_forward_pre_hook(partial(self._enter, name), prepend=True)
                module.register_forward_hook(self._leave, always_call=True)

    def restart(self) -> None:
        self._timeline.restart()
        self._running, self._first_nodes, self._owners = _OUTSIDE, [0], [_OUTSIDE]

    def seconds(self) -> dict[str, float]:
        return {name: each for name, each in self._timeline.seconds().items() if name != _OUTSIDE}

    def _switch(self, name: str, *_: object) -> None:
        self._timeline.mark(self._running)
        self._running = name

    def _enter(self, name: str, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._open.append(self._running)
            self._go_on_in(name)

    def _leave(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._open:
            self._go_on_in(self._open.pop())

    def _go_on_in(self, name: str) -> None:
        self._switch(name)
        self._first_nodes.append(torch._C._autograd._get_sequence_nr())
        self._owners.append(name)

    def _backward(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or not self._owners:
            return original(*args, **kwargs)
        around = self._running
        self._switch(_OUTSIDE)
        with ExitStack() as hooks:
            waiting = [each.grad_fn for _, each in models.tensors_in(args[:1]) if each.grad_fn]
            seen = set(waiting)
            while waiting:
                node = waiting.pop()
                if not hasattr(node, "variable"):  # a parameter's node runs right after its user's
                    owner = self._owners[bisect_right(self._first_nodes, node._sequence_nr()) - 1]
                    hooks.enter_context(node.register_prehook(partial(self._switch, owner)))
                below = {each for each, _ in node.next_functions if each is not None} - seen
                seen |= below
                waiting += below
            try:
                return original(*args, **kwargs)
            finally:
                self._switch(around)
