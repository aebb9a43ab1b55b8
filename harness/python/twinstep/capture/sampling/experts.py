"""The definition of a mixture's experts, as transformers stores them: stacked, in two tensors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.functional import linear

from ...support import models
from ...support.formats import roundoff
from ..modules.taps import kept, total
from .kinds import gate_of
from .layers import Expected, Layer, Parameters, RowResult, Rows, spread_of, wide_format
from .sketches import LEFT, RIGHT, project, signs

_CHAIN = 2  # a term of a gradient has some four roundings behind it, which err twice as much as one


@dataclass
class _Product:
    """One of an expert's two, with its tensors by token."""

    key: str
    weight: torch.Tensor  # [out, in]
    bias: torch.Tensor | None
    x: torch.Tensor
    dy: torch.Tensor
    #: Of the first: by how much `dy` jumps where a rounding of its result crosses a kink.
    jumps: Callable[[], torch.Tensor] | None = None


class Experts(Layer):
    """y_t = sum_k w_tk * down_e(gate(up_e(x_t))), where e = index_tk."""

    def __init__(
        self,
        module: torch.nn.Module,
        held: Parameters,
        arguments: list[torch.Tensor],
        cut: Callable[[torch.Tensor], torch.Tensor | None],
        autocast: torch.dtype | None,
    ) -> None:
        """`arguments` are x [tokens, n], and index and w [tokens, k]."""
        self._gate, self._transposed = gate_of(module), getattr(module, "is_transposed", False)
        self._keys = ("gate_up_proj" if "gate_up_proj" in held else "up_proj", "down_proj")
        self._trained = [key for key, each in held.items() if each.requires_grad]
        self._autocast = autocast
        self.indices = cut(arguments[1])
        # Its parameters' gradients need its weights, which may be sharded until backward is over.
        self._arguments = [kept(each) for each in arguments if self._trained]
        self._gradients: list[torch.Tensor] = []

    def expect(self, dy: torch.Tensor) -> Iterator[tuple[str, Expected]]:
        self._gradients += [kept(dy)] if self._trained else []
        return iter(())

    def _each_expert(
        self,
        weights: Parameters,
        arguments: list[torch.Tensor],
        dy: torch.Tensor,
        dtype: torch.dtype,
    ) -> Iterator[tuple[int, tuple[torch.Tensor, ...], _Product, _Product]]:
        """With its places in `index`, and its products."""
        x, index, w, dy = (each.to(weights["down_proj"].device) for each in (*arguments, dy))

        def parameters(key: str, expert: int) -> tuple[torch.Tensor, torch.Tensor | None]:
            weight, bias = weights[key][expert].to(dtype), weights.get(f"{key}_bias")
            bias = None if bias is None else bias[expert].to(dtype)
            return weight.T if self._transposed else weight, bias

        for expert in index.unique().tolist():
            places = (index == expert).nonzero(as_tuple=True)
            up, down = (parameters(key, expert) for key in self._keys)
            own = x[places[0]].to(dtype)
            scaled = dy[places[0]].to(dtype) * w[places][:, None].to(dtype)
            with torch.enable_grad():
                before = linear(own, *up).requires_grad_()
                hidden = self._gate(before)
                d_hidden = scaled @ down[0]
                (d_before,) = torch.autograd.grad(hidden, before, d_hidden)
            jumps = partial(self._jumps, before.detach(), d_hidden)
            first = _Product(self._keys[0], *up, own, d_before, jumps)
            yield expert, places, first, _Product("down_proj", *down, hidden.detach(), scaled)

    def _jumps(self, before: torch.Tensor, d_hidden: torch.Tensor) -> torch.Tensor:
        """A second difference, which is nearly zero but at a kink, such as gpt-oss's clamp."""
        wide, step = wide_format(before.dtype), roundoff(before.dtype)
        found = torch.zeros_like(before, dtype=wide)
        for factor, weight in ((1 - step, 1), (1, -2), (1 + step, 1)):
            with torch.enable_grad():
                moved = (before.to(wide) * factor).requires_grad_()
                found += (
                    weight * torch.autograd.grad(self._gate(moved), moved, d_hidden.to(wide))[0]
                )
        return found

    def _format(self, weights: Parameters) -> torch.dtype:
        return self._autocast or weights["down_proj"].dtype

    def on_rows(self, weights: Parameters, rows: Rows) -> Iterator[RowResult]:
        device, narrow = weights["down_proj"].device, self._format(weights)
        x, w, dy = (each.to(device) for each in (*rows.inputs, rows.dy))
        runs = []
        for dtype in (wide_format(narrow), narrow):
            y, dx, dw = (torch.zeros_like(each, dtype=dtype) for each in (dy, x, w))
            for _, places, up, down in self._each_expert(weights, [x, self.indices, w], dy, dtype):
                own = linear(down.x, down.weight, down.bias)
                y.index_add_(0, places[0], own * w[places][:, None].to(dtype))
                dx.index_add_(0, places[0], up.dy @ up.weight)
                dw[places] = (own * dy[places[0]].to(dtype)).sum(1)
            runs.append((y, dx, dw))
        outputs, *gradients = zip(*runs, strict=True)
        yield RowResult("output", rows.y, *outputs)
        names = ("input's gradient", "routing weights' gradient")
        for name, found, own in zip(names, rows.gradients, gradients, strict=True):
            if found is not None:
                yield RowResult(name, found, *own)

    def on_all(self, weights: Parameters) -> Iterator[tuple[str, Expected]]:
        if not self._gradients:
            return
        dy, narrow = total(self._gradients, self._gradients[0]), self._format(weights)
        dtype = narrow if narrow in models.NARROW else torch.float64
        lefts: dict[str, list[torch.Tensor]] = {key: [] for key in self._trained}
        rights: dict[str, list[torch.Tensor]] = {key: [] for key in self._trained}
        doubts = dict.fromkeys(self._trained, 0.0)
        for expert, _, *products in self._each_expert(weights, self._arguments, dy, dtype):
            for each in products:
                jumps = each.jumps() if each.jumps and dtype in models.NARROW else None
                ones = each.dy.new_ones(len(each.dy), 1)
                sides = (each.x, each.dy) if self._transposed else (each.dy, each.x)
                for key, (left, right), x in (
                    (each.key, sides, each.x),
                    (f"{each.key}_bias", (ones, each.dy), ones),
                ):
                    if key in lefts and jumps is not None:
                        doubts[key] = math.hypot(doubts[key], spread_of(jumps, x.float()))
                    if key in lefts:  # this expert's rows of the stacked matrix
                        mixing = signs(LEFT, len(weights[key]) * left.shape[1], left.device)
                        lefts[key].append(left.double() @ mixing.split(left.shape[1], 1)[expert].T)
                        rights[key].append(project(right, RIGHT))
        for key in self._trained:
            left, right = torch.cat(lefts[key]), torch.cat(rights[key])
            spread = _CHAIN * spread_of(left, right)
            yield (
                key,
                Expected((left.T @ right).flatten(), len(dy), spread, of_operands=doubts[key]),
            )
        self._arguments, self._gradients = [], []
