"""Definitions of the modules that hold a model's weights, which are too large to send to a twin.

Each says what a parameter's gradient must be from all tokens of a call, in the form of a sketch.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...support import models
from ...support.borrowing import borrowed
from ...support.formats import roundoff
from ..options import CannotSample
from .selection import Selection
from .sketches import LEFT, RIGHT, project, row_chunks, signs

_COLUMNS = 64  # of a gain, beside which its sketch would need a copy of the activations
_LARGE_GAIN = 16  # beside which a bias leaves no rounding in the slope


class Kind(NamedTuple):
    """A subject's module and its twin must be of the same."""

    name: str
    setting: float = 1


def kind_of(module: torch.nn.Module) -> Kind | None:
    """None unless Twinstep defines its forward pass."""
    own = models.class_of(module)
    is_the_librarys = own.__module__.startswith("transformers.")
    if isinstance(module, torch.nn.Linear):
        plain = own.forward is torch.nn.Linear.forward or not is_the_librarys
        return Kind("linear") if plain else None
    if is_the_librarys and own.__name__ == "Conv1D":
        return Kind("transposed")
    if isinstance(module, torch.nn.Embedding):
        scale = getattr(module, "embed_scale", None)
        plain = (
            own.forward is torch.nn.Embedding.forward or not is_the_librarys or scale is not None
        )
        if plain and module.max_norm is None and not module.scale_grad_by_freq:
            # As 16 bits may have rounded it.
            return Kind("embedding", float(torch.as_tensor(scale or 1).bfloat16()))
    if own is torch.nn.Dropout and module.training and 0 < module.p < 1:
        return Kind("dropout", module.p)
    return None


@dataclass
class Expected:
    """Of one parameter's gradient."""

    sketch: torch.Tensor
    tokens: int
    #: The root sum of squares of the tokens' terms, each of which may be rounded.
    spread: float
    narrow_sum: float = 0  # the relative error of PyTorch's, where that adds token by token
    columns: torch.Tensor | None = None  # if it has only those


class RowResult(NamedTuple):
    key: str  # "out" or "in", for the output or the input's gradient
    truth: torch.Tensor
    noise_run: torch.Tensor


class Layer:
    """Of one call."""

    def expect(self, dy: torch.Tensor) -> Iterator[tuple[torch.Tensor, Expected]]:
        """From one term of the output's gradient, [tokens, n]."""
        return iter(())

    def on_rows(
        self, x: torch.Tensor | None, y: torch.Tensor, dy: torch.Tensor, dx: torch.Tensor | None
    ) -> Iterator[RowResult]:
        """From the subject's sampled rows, each [rows, n]."""
        return iter(())


def _spread(left: torch.Tensor, right: torch.Tensor) -> float:
    return float((left.norm(dim=1) * right.norm(dim=1)).norm())


def wide_format(dtype: torch.dtype) -> torch.dtype:
    """Beside the noise of 16 bits, fp32 is as true as fp64."""
    return torch.float32 if dtype in models.NARROW else torch.float64


def _pieces_of(weight: torch.Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, torch.Tensor]]:
    """A copy in another format is never whole."""
    if weight.dtype == dtype:
        return iter([(slice(None), weight)])
    return ((rows, chunk.to(dtype)) for rows, chunk in row_chunks(weight, 4))


def with_weight(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """x W^T + b, in that format."""
    x, bias = x.to(weight.device, dtype), None if bias is None else bias.detach().to(dtype)
    parts = [
        torch.nn.functional.linear(x, piece, None if bias is None else bias[rows])
        for rows, piece in _pieces_of(weight, dtype)
    ]
    return torch.cat(parts, 1)


def times_weight(dy: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """dy W, in that format."""
    dy = dy.to(weight.device, dtype)
    parts = (dy[:, rows] @ piece for rows, piece in _pieces_of(weight, dtype))
    return sum(each.to(wide_format(dtype)) for each in parts).to(dtype)


class Linear(Layer):
    """y = x W^T + b; or x W + b, if it is `transposed`."""

    def __init__(self, module: torch.nn.Module, x: torch.Tensor, transposed: bool) -> None:
        self._weight, self._bias, self._transposed = module.weight, module.bias, transposed
        self._sides = (LEFT, RIGHT) if transposed else (RIGHT, LEFT)
        if self._weight.requires_grad:
            self._x = project(x.detach().reshape(-1, x.shape[-1]), self._sides[0])

    def expect(self, dy: torch.Tensor) -> Iterator[tuple[torch.Tensor, Expected]]:
        if self._weight.requires_grad:
            mixed = project(dy, self._sides[1])
            left, right = (self._x, mixed) if self._transposed else (mixed, self._x)
            yield self._weight, Expected((left.T @ right).flatten(), len(dy), _spread(left, right))
        if self._bias is not None and self._bias.requires_grad:
            total = sum(chunk.double().sum(0) for _, chunk in row_chunks(dy))
            yield self._bias, Expected(total, len(dy), float(project(dy, LEFT).norm()))

    def on_rows(
        self, x: torch.Tensor | None, y: torch.Tensor, dy: torch.Tensor, dx: torch.Tensor | None
    ) -> Iterator[RowResult]:
        assert x is not None
        weight = self._weight.detach().T if self._transposed else self._weight.detach()
        formats = wide_format(y.dtype), y.dtype
        yield RowResult("out", *(with_weight(x, weight, self._bias, each) for each in formats))
        if dx is not None:
            yield RowResult("in", *(times_weight(dy, weight, each) for each in formats))


def _narrow_sum(terms: torch.Tensor, groups: torch.Tensor) -> float:
    """The relative error of adding the rows of each group one by one, in their own format."""
    count = int(groups.max()) + 1
    true, narrow = (
        torch.ops.aten.embedding_dense_backward(each, groups, count, -1, False)
        for each in (terms.double(), terms.contiguous())
    )
    return float(((narrow - true).norm() / true.norm()).nan_to_num(0, 0))


class Embedding(Layer):
    """y = scale * W[ids]."""

    def __init__(self, module: torch.nn.Module, ids: torch.Tensor, rows: Selection) -> None:
        self._weight, self._padding = module.weight, module.padding_idx
        scale = torch.as_tensor(getattr(module, "embed_scale", 1.0))
        self._scale, self._ids = float(scale.to(module.weight.dtype)), ids.flatten().clone()
        found = None if ids.is_floating_point() else rows.cut(torch.atleast_2d(ids))
        if found is None or not any(map(found.cpu().long().equal, (rows.ids, rows.positions))):
            raise CannotSample("an embedding is of neither tokens nor their positions")
        self._sampled = found.flatten()

    def expect(self, dy: torch.Tensor) -> Iterator[tuple[torch.Tensor, Expected]]:
        if not self._weight.requires_grad:
            return
        left = signs(LEFT, len(self._weight), dy.device)[:, self._ids].T * self._scale
        if self._padding is not None:
            left = left * (self._ids != self._padding)[:, None]
        right, groups = project(dy, RIGHT), self._ids.unique(return_inverse=True)[1]
        narrow = _narrow_sum(dy[:, :_COLUMNS], groups)
        yield (
            self._weight,
            Expected((left.T @ right).flatten(), len(dy), _spread(left, right), narrow),
        )

    def on_rows(
        self, x: torch.Tensor | None, y: torch.Tensor, dy: torch.Tensor, dx: torch.Tensor | None
    ) -> Iterator[RowResult]:
        rows = self._weight.detach()[self._sampled]
        yield RowResult("out", rows.double() * self._scale, rows * self._scale)


class Dropout(Layer):
    """y = x * mask / (1 - p), where the subject's results show the mask."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._factor = 1 / (1 - module.p)

    def on_rows(
        self, x: torch.Tensor | None, y: torch.Tensor, dy: torch.Tensor, dx: torch.Tensor | None
    ) -> Iterator[RowResult]:
        assert x is not None
        kept = y != 0 if dx is None else (y != 0).where(x != 0, dx != 0)
        for key, given in [("out", x), *[("in", dy)] * (dx is not None)]:
            mask = kept.double() * self._factor
            yield RowResult(key, given.double() * mask, given * mask.to(given.dtype))


class Gains(Layer):
    """Vectors that each scale or shift the output's last dimension, as a norm's do. The twin judges
    the forward pass, and that gives each token's slope: (f(v) - f(0)) / v."""

    def __init__(
        self,
        module: torch.nn.Module,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        y: torch.Tensor,
    ) -> None:
        width = y.shape[-1]
        self._columns = torch.linspace(0, width - 1, min(width, _COLUMNS)).long().to(y.device)
        self._sums_narrowly = isinstance(module, torch.nn.LayerNorm)
        self._slopes: dict[torch.Tensor, torch.Tensor] = {}
        own = dict(module.named_parameters())

        def columns_with(name: str, value: float) -> torch.Tensor:
            with (
                torch.no_grad(),
                borrowed(module, weights=own | {name: torch.full_like(own[name], value)}),
            ):
                output = module.forward(*models.copied(tuple(args)), **models.copied(dict(kwargs)))
            return self._columns_of(output)

        for name, each in own.items():
            if not each.requires_grad:
                continue
            if each.shape != (width,):
                raise CannotSample(f"{type(module).__name__}'s {name} is no gain and no bias")
            at_zero = columns_with(name, 0)
            slope = (columns_with(name, _LARGE_GAIN) - at_zero) / _LARGE_GAIN
            term = each.detach()[self._columns] * slope
            off = (at_zero + term - self._columns_of(y)).norm()
            if off > 4 * roundoff(y.dtype) * (at_zero.norm() + term.norm()):
                raise CannotSample(f"{type(module).__name__} is not linear in its {name}")
            self._slopes[each] = slope.float()

    def _columns_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()[..., self._columns].reshape(-1, len(self._columns)).double()

    def expect(self, dy: torch.Tensor) -> Iterator[tuple[torch.Tensor, Expected]]:
        for parameter, slope in self._slopes.items():
            terms = self._columns_of(dy) * slope
            expected = Expected(terms.sum(0), len(dy), float(terms.norm()), columns=self._columns)
            if self._sums_narrowly:
                groups = torch.zeros(len(dy), dtype=torch.long, device=dy.device)
                expected.narrow_sum = _narrow_sum(terms.to(parameter.dtype), groups)
            yield parameter, expected


def noise_of(parts: Sequence[Expected], norm: float, unit: float) -> float:
    """Of a gradient of that norm. Each part's result and terms are rounded once, which errs by
    under half a `unit` on average, and its sum in fp32 takes a random walk."""
    errors = (
        math.hypot(
            (unit / 2 + 2**-25 * math.sqrt(each.tokens)) * math.hypot(norm, each.spread),
            each.narrow_sum * norm,
        )
        for each in parts
    )
    return math.hypot(*errors)
