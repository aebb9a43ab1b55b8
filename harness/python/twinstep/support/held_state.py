"""Puts back what a module holds in its attributes, after a pass of ours has changed it in place."""

import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

_CONTAINERS = (dict, OrderedDict, defaultdict, Counter, list, deque, set)
_REGISTERED = ("_parameters", "_buffers", "_modules")
_DEPTH = 3  # of containers within containers
_MOST_BYTES = 1 << 26  # a larger tensor or array is taken for a constant


class HeldState:
    """Flags and containers go back together. A model that installs a hook once and notes that in a
    flag would otherwise gain one with each run, and compute something else."""

    def __init__(self) -> None:
        self._containers: list[tuple[Any, Any]] = []  # each with a copy, unless it is empty
        self._undos: list[Callable[[], object]] = []

    def keep(self, module: torch.nn.Module) -> None:
        attributes = vars(module)
        self._containers.append((attributes, attributes.copy()))
        for key, value in attributes.items():
            self._keep(value, 0 if key in _REGISTERED else _DEPTH)

    def restore(self) -> None:
        for container, earlier in reversed(self._containers):
            container.clear()
            if earlier:
                is_sequence = isinstance(container, list | deque)
                (container.extend if is_sequence else container.update)(earlier)
        for undo in reversed(self._undos):
            undo()

    def _keep(self, value: Any, depth: int) -> None:
        if type(value) in _CONTAINERS:
            self._containers.append((value, value.copy() if value else ()))
        elif type(value) is not tuple:
            self._undos += _undos_for(value)
            return
        if value and depth:
            for each in value.values() if isinstance(value, dict) else value:
                self._keep(each, depth - 1)


def _undos_for(value: object) -> Iterable[Callable[[], object]]:
    numpy = sys.modules.get("numpy")
    if isinstance(value, torch.Tensor):
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return ()
        storage = value.untyped_storage()
        if not (value.requires_grad or value.is_meta) and 0 < storage.nbytes() <= _MOST_BYTES:
            memory = torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage)
            return [partial(_put_back, memory, memory.clone())]
    elif isinstance(value, torch.Generator):
        return [partial(value.set_state, value.get_state())]
    elif type(value) is random.Random:
        return [partial(value.setstate, value.getstate())]
    elif numpy is not None and type(value).__module__.startswith("numpy"):
        if isinstance(value, numpy.ndarray) and value.flags.writeable:
            return [partial(numpy.copyto, value, value.copy())] * (value.nbytes <= _MOST_BYTES)
        if isinstance(value, numpy.random.Generator):
            return [partial(setattr, value.bit_generator, "state", value.bit_generator.state)]
        if isinstance(value, numpy.random.RandomState):
            return [partial(value.set_state, value.get_state())]
    return ()


def _put_back(memory: torch.Tensor, earlier: torch.Tensor) -> None:
    """It may have been freed, or be mapped read-only from a file."""
    if memory.untyped_storage().nbytes() >= len(earlier) and not memory.equal(earlier):
        memory.copy_(earlier)
