"""Sketches the state that a script keeps beside its trained weights, for the judge of a resume."""

import hashlib
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType

import torch

from ...capture.layouts.parts import local
from ...capture.sampling.sketches import sketch
from ...support.call_sites import variables_of_callers

_DEPTH, _MOST_OBJECTS = 3, 50_000  # of the search through the script's variables
_NUMBERS = 16  # of each sketch
_NO_STATE = (type, ModuleType, FunctionType, MethodType, torch.optim.Optimizer, torch.Tensor)


def _state_of_generator(value: object) -> bytes | None:
    if isinstance(value, torch.Generator):
        return bytes(value.get_state().tolist())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return pickle.dumps(value.getstate())
    if (numpy := sys.modules.get("numpy.random")) is None:
        return None
    if isinstance(value, numpy.Generator):
        return pickle.dumps(value.bit_generator.state)
    return pickle.dumps(value.get_state()) if isinstance(value, numpy.RandomState) else None


def _members(value: object) -> Mapping[object, object]:
    if type(value) in (list, tuple):
        return dict(enumerate(value[:_MOST_OBJECTS]))  # type: ignore[index]
    if isinstance(value, dict):
        return value
    return {} if isinstance(value, _NO_STATE) else getattr(value, "__dict__", {})


def _found(trained: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor | bytes]]:
    """Modules, generators, and collections of tensors that have the weights' shapes, as an average
    of them does. Any other tensor may be data or a log, and shows in the gradient if it is not."""
    shapes, own = {each.shape for each in trained.values() if each.dim()}, set(trained.values())
    waiting = deque((name, each, 0) for name, each in variables_of_callers())
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value, depth = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if (state := _state_of_generator(value)) is not None:
            yield path, state
        elif isinstance(value, torch.nn.Module):
            tensors = [*value.named_parameters(), *_saved_buffers(value)]
            yield from ((f"{path}.{name}", each) for name, each in tensors if each not in own)
        elif depth < _DEPTH:
            members = {f"{path}.{key}": each for key, each in _members(value).items()}
            tensors = [(key, each) for key, each in members.items() if torch.is_tensor(each)]
            if len(tensors) > 1 and all(each.shape in shapes for _, each in tensors if each.dim()):
                yield from ((key, each) for key, each in tensors if each.dim() and each not in own)
            waiting += ((key, each, depth + 1) for key, each in members.items())


def _saved_buffers(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for path, module in model.named_modules():
        for key, each in module.named_buffers(recurse=False):
            if key not in module._non_persistent_buffers_set:
                yield f"{path}.{key}".lstrip("."), each


def _sketch_of(value: torch.Tensor | bytes) -> list[float]:
    if isinstance(value, bytes):
        return [float(each) for each in hashlib.sha256(value).digest()[:8]]
    tensor = local(value.detach()).to_dense().nan_to_num(0, 0, 0)
    return list(sketch(tensor.view(-1, 1) if tensor.dim() < 2 else tensor)[:_NUMBERS].tolist())


class KeptState:
    def __init__(self) -> None:
        self._last: dict[str, list[float]] = {}
        self._moved: set[str] = set()

    def after_step(self, trained: Mapping[str, torch.Tensor]) -> dict[str, dict[str, object]]:
        """An average may move only now and then. A generator counts only while it moves, since a
        resumed loader may get to the same batches in another way."""
        state: dict[str, dict[str, object]] = {}
        seen: set[int] = set()
        for path, value in _found(trained):
            is_tensor = not isinstance(value, bytes)
            if is_tensor and (id(value) in seen or value.is_meta or not local(value).numel()):  # type: ignore[union-attr]
                continue
            seen.add(id(value))
            numbers = _sketch_of(value)
            moves = self._last.get(path, numbers) != numbers or (is_tensor and path in self._moved)
            self._moved |= {path} if moves else set()
            self._last[path], size = numbers, sum(each * each for each in numbers) ** 0.5
            state[path] = {"sketch": numbers, "size": size * is_tensor, "moves": moves}
        return state
