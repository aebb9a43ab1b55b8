"""A few elements of each of an optimizer's tensors, always the same ones."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import count

import torch

from ..capture.layouts.parts import local

WIDTH = 256  # elements of each tensor


@cache
def _indices(size: int, device: torch.device) -> torch.Tensor:
    """A stride that shares no factor with the size meets every column."""
    stride = next(each for each in count(max(size // WIDTH, 1)) if math.gcd(each, size) == 1)
    return torch.arange(WIDTH, device=device) * stride % size


def row_of(tensor: object) -> torch.Tensor | None:
    """Of this rank's part. None if it has no plain values."""
    if not isinstance(tensor, torch.Tensor):
        return None
    own = local(tensor).detach()
    if type(own) is not torch.Tensor or own.layout != torch.strided or not own.numel():
        return None
    return None if own.is_meta or own.is_complex() else own.take(_indices(own.numel(), own.device))


def stacked(rows: Sequence[torch.Tensor | None]) -> torch.Tensor:
    """[tensors, WIDTH] in fp64, on the first one's device. A missing row is zero."""
    device = next((each.device for each in rows if each is not None), "cpu")
    zeros = torch.zeros(WIDTH, device=device)
    return torch.stack([zeros if each is None else each.to(device) for each in rows]).double()


def elements_of(tensors: Iterable[object]) -> torch.Tensor:
    return stacked([row_of(each) for each in tensors])
