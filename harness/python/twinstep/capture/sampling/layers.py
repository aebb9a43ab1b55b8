"""Definitions of the modules that hold a model's weights.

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
from ...support.quantized import Operands, rounded_to
from ..modules.taps import Arguments
from ..options import CannotSample, NotByToken
from .selection import Selection
from .sketches import LEFT, RIGHT, project, row_chunks, signs

Parameters = Mapping[str, torch.Tensor]  # of one module, by its names for them

_COLUMNS = 64  # of a gain, beside which its sketch would need a copy of the activations
_LARGE_GAIN = 16  # beside which a bias leaves no rounding in the slope


@dataclass
class Expected:
    """Of one parameter's gradient."""

    sketch: torch.Tensor
    tokens: int
    #: The root sum of squares of the tokens' terms, each of which may be rounded.
    spread: float
    narrow_sum: float = 0  # the relative error of PyTorch's, where that adds token by token
    columns: torch.Tensor | None = None  # if it has only those
    #: The error that rounding them to 8 bits makes, or across a jump in an activation's slope.
    of_operands: float = 0


class Rows(NamedTuple):
    """The subject's, each [rows, n]."""

    inputs: list[torch.Tensor]
    gradients: list[torch.Tensor | None]  # of those that need one
    y: torch.Tensor
    dy: torch.Tensor


class RowResult(NamedTuple):
    quantity: str
    found: torch.Tensor
    truth: torch.Tensor
    noise_run: torch.Tensor


class Layer:
    """Of one call. It is given its weights only once backward is over."""

    def expect(self, dy: torch.Tensor) -> Iterator[tuple[str, Expected]]:
        """From one term of the output's gradient, [tokens, n]."""
        return iter(())

    def on_rows(self, weights: Parameters, rows: Rows) -> Iterator[RowResult]:
        return iter(())

    def on_all(self, weights: Parameters) -> Iterator[tuple[str, Expected]]:
        """What `expect` could not say without the weights."""
        return iter(())


def spread_of(left: torch.Tensor, right: torch.Tensor) -> float:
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

    def __init__(
        self,
        held: Parameters,
        x: torch.Tensor,
        transposed: bool,
        operands: Operands | None,
        autocast: torch.dtype | None,
    ) -> None:
        self._autocast = autocast
        self._trained = [key for key, each in held.items() if each.requires_grad]
        self._transposed, self._operands = transposed, operands
        self._sides = (LEFT, RIGHT) if transposed else (RIGHT, LEFT)
        self._in_8_bits = operands is not None and operands.in_8_bits
        self._largest: dict[str, torch.Tensor] = {}  # of x and dy, which sets their scales there
        self._x = self._mixed("x", x.detach().reshape(-1, x.shape[-1]), self._sides[0])

    def _rounded(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if self._operands is None:
            return tensor
        dtype = self._operands.backward if name == "dy" else self._operands.forward
        return rounded_to(tensor, dtype, self._largest.get(name))

    def _mixed(self, name: str, tensor: torch.Tensor, count: int) -> list[torch.Tensor]:
        """Its projection; and in 8 bits that of what it rounds to."""
        if self._in_8_bits:
            self._largest[name] = tensor.abs().max().maximum(self._largest.get(name, tensor[0, 0]))
        if "weight" not in self._trained:
            return []
        ways = [tensor, self._rounded(name, tensor)] if self._in_8_bits else [tensor]
        return [project(each, count) for each in ways]

    def expect(self, dy: torch.Tensor) -> Iterator[tuple[str, Expected]]:
        sides = [self._mixed("dy", dy, self._sides[1]), self._x]
        if pairs := list(zip(*sides[:: -1 if self._transposed else 1], strict=True)):
            sketches = [(left.T @ right).flatten() for left, right in pairs]
            expected = Expected(sketches[0], len(dy), spread_of(*pairs[0]))
            expected.of_operands = float((sketches[-1] - sketches[0]).norm())
            yield "weight", expected
        if "bias" in self._trained:
            total = sum(chunk.double().sum(0) for _, chunk in row_chunks(dy))
            yield "bias", Expected(total, len(dy), float(project(dy, LEFT).norm()))

    def on_rows(self, weights: Parameters, rows: Rows) -> Iterator[RowResult]:
        (x,), (dx,), bias = rows.inputs, rows.gradients, weights.get("bias")
        weight = weights["weight"].T if self._transposed else weights["weight"]
        narrow, rounded = rows.y.dtype, self._rounded("weight", weight)
        if self._operands is not None and not self._in_8_bits:
            narrow = max(narrow, self._operands.forward, self._autocast or narrow, key=roundoff)
        wide = wide_format(narrow)
        truth = with_weight(x, weight, bias, wide)
        noise_run = with_weight(self._rounded("x", x), rounded, bias, narrow)
        yield RowResult("output", rows.y, truth, noise_run)
        if dx is not None:
            noise_run = times_weight(self._rounded("dy", rows.dy), rounded, narrow)
            yield RowResult("input's gradient", dx, times_weight(rows.dy, weight, wide), noise_run)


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

    def __init__(
        self, module: torch.nn.Module, held: Parameters, ids: torch.Tensor, rows: Selection
    ) -> None:
        self._held, self._padding = held["weight"], module.padding_idx
        self._scale = torch.as_tensor(getattr(module, "embed_scale", 1.0))
        self._ids, found = ids.flatten().clone(), rows.cut(torch.atleast_2d(ids))
        if found is None or not any(map(found.cpu().long().equal, (rows.ids, rows.positions))):
            raise NotByToken("an embedding is of neither tokens nor their positions")
        self._sampled = found.flatten()

    def expect(self, dy: torch.Tensor) -> Iterator[tuple[str, Expected]]:
        if not self._held.requires_grad:
            return
        left = signs(LEFT, len(self._held), dy.device)[:, self._ids].T
        left = left * float(self._scale.to(dy.dtype))
        if self._padding is not None:
            left = left * (self._ids != self._padding)[:, None]
        right, groups = project(dy, RIGHT), self._ids.unique(return_inverse=True)[1]
        narrow = _narrow_sum(dy[:, :_COLUMNS], groups)
        sketch = (left.T @ right).flatten()
        yield "weight", Expected(sketch, len(dy), spread_of(left, right), narrow)

    def on_rows(self, weights: Parameters, rows: Rows) -> Iterator[RowResult]:
        own = weights["weight"][self._sampled]
        scale = float(self._scale.to(own.dtype))
        yield RowResult("output", rows.y, own.double() * scale, own * scale)


class Dropout(Layer):
    """y = x * mask / (1 - p), where the subject's results show the mask."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._factor = 1 / (1 - module.p)

    def on_rows(self, weights: Parameters, rows: Rows) -> Iterator[RowResult]:
        (x,), (dx,), y, dy = rows
        kept = y != 0 if dx is None else (y != 0).where(x != 0, dx != 0)
        mask = kept.double() * self._factor
        for quantity, found, given in (("output", y, x), ("input's gradient", dx, dy)):
            if found is not None:
                yield RowResult(quantity, found, given.double() * mask, given * mask.to(given))


class Gains(Layer):
    """Vectors that each scale or shift the output's last dimension, as a norm's do. The twin judges
    the forward pass, and that gives each token's slope: (f(v) - f(0)) / v."""

    def __init__(
        self,
        module: torch.nn.Module,
        own: Parameters,
        trained: Sequence[str],
        arguments: Arguments,
        y: torch.Tensor,
    ) -> None:
        width, self._own = y.shape[-1], own
        self._columns = torch.linspace(0, width - 1, min(width, _COLUMNS)).long().to(y.device)
        self._sums_narrowly = isinstance(module, torch.nn.LayerNorm)
        self._slopes: dict[str, torch.Tensor] = {}

        def columns_with(name: str, value: float) -> torch.Tensor:
            weights = {**own, name: torch.full_like(own[name], value)}
            args, kwargs = models.copied(arguments)
            with torch.no_grad(), borrowed(module, weights=weights):
                return self._columns_of(module.forward(*args, **kwargs))

        for name in trained:
            if own[name].shape != (width,):
                raise CannotSample(f"{type(module).__name__}'s {name} is no gain and no bias")
            at_zero = columns_with(name, 0)
            slope = (columns_with(name, _LARGE_GAIN) - at_zero) / _LARGE_GAIN
            term = own[name][self._columns] * slope
            off = (at_zero + term - self._columns_of(y)).norm()
            if off > 4 * roundoff(y.dtype) * (at_zero.norm() + term.norm()):
                raise CannotSample(f"{type(module).__name__} is not linear in its {name}")
            self._slopes[name] = slope.float()

    def _columns_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()[..., self._columns].reshape(-1, len(self._columns)).double()

    def expect(self, dy: torch.Tensor) -> Iterator[tuple[str, Expected]]:
        for name, slope in self._slopes.items():
            terms = self._columns_of(dy) * slope
            expected = Expected(terms.sum(0), len(dy), float(terms.norm()), columns=self._columns)
            if self._sums_narrowly:
                groups = torch.zeros(len(dy), dtype=torch.long, device=dy.device)
                dtype = max(self._own[name].dtype, dy.dtype, key=roundoff)
                expected.narrow_sum = _narrow_sum(terms.to(dtype), groups)
            yield name, expected


def noise_of(parts: Sequence[Expected], norm: float, unit: float) -> float:
    """Of a gradient of that norm. Each part's result and terms are rounded once, which errs by
    under half a `unit` on average, and its sum in fp32 takes a random walk."""
    errors = (
        math.hypot(
            (unit / 2 + 2**-25 * math.sqrt(each.tokens)) * math.hypot(norm, each.spread),
            each.narrow_sum * norm,
            each.of_operands,
        )
        for each in parts
    )
    return math.hypot(*errors)
