"""Cuts a call's inputs down while it still fails."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T")
Inputs = tuple[object, object]  # arguments and keywords

_MOST_TRIES = 200


def _cut(inputs: Inputs, size: int, part: slice, axis: int | None) -> Inputs:
    """Tensors that go together, such as a mask and its tokens, share the size of a dimension."""

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        chosen = (own == size and axis in (None, i) for i, own in enumerate(tensor.shape))
        return tensor[tuple(part if each else slice(None) for each in chosen)].clone()

    smaller: Inputs = tree_map_only(torch.Tensor, cut, inputs)
    return smaller


def _smaller(inputs: Inputs) -> Iterator[Inputs]:
    first = next((each for each in tree_leaves(inputs) if torch.is_tensor(each)), torch.ones(()))
    for axis, size in enumerate(first.shape):
        for part in (slice(size // 2), slice(size // 2, None)) if size > 1 else ():
            yield _cut(inputs, size, part, axis)
            yield _cut(inputs, size, part, None)


def shrunk(inputs: Inputs, fail: Callable[[Inputs], T | None]) -> T | None:
    """What `fail` gives for the smallest inputs on which it gives anything."""
    best, tries = fail(inputs), 0
    candidates = _smaller(inputs)
    while best is not None and tries < _MOST_TRIES and (each := next(candidates, None)) is not None:
        tries += 1
        with suppress(Exception):  # a cut may not fit the user's code
            if (found := fail(each)) is not None:
                best, candidates = found, _smaller(each)
    return best
