"""Holds a hand-written backward against finite differences of its own forward.

For the gradient g that it really got, and a random direction v of one input,

    <backward(g), v> = <g, f(x + e v) - f(x - e v)> / 2e

The second difference f(x + e v) - 2 f(x) + f(x - e v) bounds what curvature, kinks and the
forward's own rounding can do to that, and is the noise.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ...capture.modules.functions import FunctionCall
from ...support.call_sites import line_of
from ...support.causes import cause_of
from ...trace.measures import Measure
from ..arithmetic import RealDouble

DIRECTIONS = 4
# Of the allowance. One direction that agrees so well is enough: an error as large as the allowance
# would look like that less than once in 1,000 times.
_BEYOND_CHANCE = 2**-10
# Relative steps: about the square roots of the roundoffs of fp64, fp32 and bf16, and one that shows
# whether a function has steps of its own.
_FINE_STEP, _SINGLE_STEP, TELLING_STEP, _COARSE_STEP = 2**-24, 2**-12, 2**-8, 2**-4
LEAST_ROUNDOFF = 2**-14  # a derivative's constants may be written with five digits
_MOST_GROUPS = 128  # of tokens that are told apart


@dataclass
class Findings:
    measures: list[Measure] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    undecided: str = ""


@dataclass(frozen=True)
class _Slopes:
    """Along each of some directions."""

    claimed: torch.Tensor  # by backward
    found: torch.Tensor
    noise: torch.Tensor
    size: float  # that a slope has in a typical direction
    moves: bool

    @property
    def is_rough(self) -> bool:
        return not self.moves or not self.blur < self.size / 2

    @property
    def blur(self) -> float:
        return _rms(self.noise)

    @property
    def error(self) -> float:
        return _rms(self.claimed - self.found)


def _rms(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())


def _with_typical_slope(direction: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Its part along the gradient becomes one deviation, so no wrong factor hides by chance."""
    unit = (gradient / gradient.norm()).nan_to_num_(0, 0, 0)
    along = float(torch.vdot(direction.flatten(), unit.flatten()))
    return direction.add_(unit, alpha=math.copysign(1, along) - along)


class Function:
    """One call, in one precision. Making it runs its forward and backward."""

    def __init__(self, call: FunctionCall, dtype: torch.dtype | None) -> None:
        """Without `dtype`, its tensors stay as they were."""
        self._call, self.dtype = call, dtype
        self.args = {i: self._placed(call.args[i]) for i in call.tracked}
        leaves = {i: each.detach().requires_grad_() for i, each in self.args.items()}
        with self._running():
            outputs = self._apply(leaves)
            self._used = [
                i
                for i, each in enumerate(call.cotangents)
                if each is not None and outputs[i].requires_grad
            ]
            used = [outputs[i] for i in self._used]
            self.outputs = [each.detach().to(torch.float64, copy=True) for each in used]
            self.roundoff = max(torch.finfo(each.dtype).eps / 2 for each in used)
            self._cotangents = [
                g.to(call.device, torch.float64)
                for i in self._used
                if (g := call.cotangents[i]) is not None
            ]
            given = [
                g.to(each.dtype, copy=True) for g, each in zip(self._cotangents, used, strict=True)
            ]
            gradients = torch.autograd.grad(used, list(leaves.values()), given, allow_unused=True)
        self.gradients = dict(zip(leaves, gradients, strict=True))

    def _placed(self, value: Any) -> Any:
        """A tensor is always copied, since the function may write to it."""
        if not torch.is_tensor(value):
            return value
        dtype = self.dtype if value.is_floating_point() else None
        return value.to(self._call.device, dtype, copy=True)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Every forward draws the same numbers. A backward goes on from there, as in training."""
        device = self._call.device
        with (
            torch.random.fork_rng(devices=[device] * (device.type == "cuda")),
            torch.enable_grad(),
            RealDouble() if self.dtype == torch.float64 else ExitStack(),
        ):
            yield

    def _apply(self, changed: dict[int, torch.Tensor]) -> Sequence[torch.Tensor]:
        call = self._call
        args = [self._placed(changed.get(i, each)) for i, each in enumerate(call.args)]
        autocast = call.autocast if self.dtype is None else None
        with torch.autocast(call.device.type, autocast, enabled=autocast is not None):
            output = call.function.apply(*args, **call.kwargs)
        return output if isinstance(output, tuple) else (output,)

    def _outputs_at(self, index: int, value: torch.Tensor) -> list[torch.Tensor]:
        with self._running():
            outputs = self._apply({index: value.detach().requires_grad_()})
        return [outputs[i].detach().double() for i in self._used]

    def _weighted(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        terms = (
            torch.where(g != 0, g * each, 0).flatten()
            for g, each in zip(self._cotangents, outputs, strict=True)
        )
        return torch.cat(list(terms))

    def slopes(self, index: int, step: float, masks: Iterable[torch.Tensor | int]) -> _Slopes:
        """One direction for each mask. Elements move relatively, so that they keep their signs."""
        x, gradient = self.args[index], self.gradients[index]
        gradient = torch.zeros_like(x) if gradient is None else gradient.to_dense()
        scale = x.double().nan_to_num(0, 0, 0).abs() if x.any() else torch.ones_like(x).double()
        generator, middle = torch.Generator().manual_seed(index), self._weighted(self.outputs)
        rounding = float(middle.norm()) * self.roundoff / (2 * step)
        rows, moves = [], False
        for mask in masks:
            draws = torch.randn(x.shape, generator=generator).to(x.device, torch.float64)
            change = step * scale * mask * _with_typical_slope(draws, gradient * scale * mask)
            ends = [(x + sign * change).to(x.dtype) for sign in (1, -1)]
            above, below = (self._weighted(self._outputs_at(index, each)) for each in ends)
            moved = (ends[0].double() - ends[1]).nan_to_num(0, 0, 0)
            bend = (above - 2 * middle + below) / (2 * step)
            noise = max(float(bend.norm()), abs(float(bend.sum())), rounding)
            rows.append(
                [
                    float((gradient * moved).sum()) / (2 * step),
                    float((above - below).sum()) / (2 * step),
                    noise,
                ]
            )
            moves |= not above.equal(below)
        claimed, found, noise = torch.tensor(rows, dtype=torch.float64).T
        size = max(float((gradient * scale).norm()), _rms(found))
        return _Slopes(claimed, found, noise, size, moves)


def widest(call: FunctionCall) -> Function:
    for dtype in (torch.float64, torch.float32):
        try:
            return Function(call, dtype)
        except Exception:  # the user's code may raise anything
            continue
    return Function(call, None)


def _sharpest(function: Function, index: int, roundoff: float) -> tuple[float, _Slopes] | None:
    """The step that blurs least. None where the function is a staircase at every one."""
    steps = [_FINE_STEP] * (function.dtype == torch.float64) + [
        _SINGLE_STEP,
        TELLING_STEP,
        _COARSE_STEP,
    ]
    glance = function.slopes(index, steps[0], [1])
    if glance.moves and glance.error + glance.blur <= _BEYOND_CHANCE * roundoff * glance.size:
        return steps[0], glance
    usable: list[tuple[float, _Slopes]] = []
    for step in steps:
        slopes = function.slopes(index, step, [1] * DIRECTIONS)
        if slopes.error + slopes.blur <= roundoff * slopes.size / 8:
            return step, slopes
        if not slopes.is_rough:
            usable.append((step, slopes))
        elif step != _COARSE_STEP:  # a finer step has only seen one stair
            usable.clear()
    return min(usable, key=lambda each: each[1].blur, default=None)


def _locate(
    measure: Measure, function: Function, index: int, step: float, call: FunctionCall
) -> None:
    x, tokens = function.args[index], call.tokens
    elements = (
        None
        if tokens is None or call.tracked[index]
        else tokens.rows(torch.arange(x.numel()).view(x.shape))
    )
    if tokens is None or elements is None:
        return
    groups = elements.tensor_split(min(len(elements), _MOST_GROUPS))
    masks = (
        torch.zeros(x.numel()).index_fill(0, each.flatten(), 1).view(x.shape).to(x.device)
        for each in groups
    )
    slopes = function.slopes(index, step, masks)
    counts = torch.tensor([len(each) for each in groups])
    sizes = slopes.claimed.abs().maximum(slopes.found.abs())
    rows = torch.stack([(slopes.claimed - slopes.found).abs(), slopes.noise, sizes]) / counts.sqrt()
    measure.tokens = torch.cat([rows.repeat_interleave(counts, 1), tokens.places])


def check_function(
    call: FunctionCall, module: str | None, roundoff: float, findings: Findings
) -> None:
    what = call.name + (f" in {module}" if module else "")
    try:
        function = widest(call)
    except Exception as error:
        cause = cause_of(error)
        findings.notices.append(
            f"the backward of {call.name} was not checked, since it cannot run alone ({cause})"
        )
        return
    if function.dtype != torch.float64:
        findings.notices.append(
            f"{call.name} has no fp64, so its backward is checked less finely: see `resolution`"
        )
    roundoff = max(roundoff, LEAST_ROUNDOFF)
    for index, is_weight in call.tracked.items():
        if function.gradients[index] is None and not is_weight:
            findings.notices.append(
                f"{call.name} gives its argument {index + 1} no gradient, which is taken as meant"
            )
            continue
        if (sharpest := _sharpest(function, index, roundoff)) is None:
            findings.notices.append(
                f"{call.name} has no slope in its argument {index + 1} that could be measured, as "
                "a rounding has none, so its backward is taken as meant"
            )
            continue
        step, slopes = sharpest
        squares = float(slopes.found.square().sum())
        along = float((slopes.claimed * slopes.found).sum()) / squares - 1 if squares else 0
        differs = slopes.error > slopes.blur + roundoff * slopes.size or math.isnan(slopes.error)
        x = function.args[index]
        if differs and any(
            each.shape == x.shape and each.equal(x.double()) for each in function.outputs
        ):
            # Nobody writes an identity by hand but to change its gradient.
            if along <= -1:
                findings.notices.append(
                    f"{what} reverses or stops the gradient, which is taken as meant"
                )
            else:
                findings.undecided = (
                    f"{what} changes only the gradient, which may be meant; give a plain model as "
                    "the reference"
                )
            continue
        measure = Measure(
            module,
            "backward",
            f"gradient of argument {index + 1} of {call.name}",
            "finite_differences",
            site=line_of(call.function.backward),
            error=slopes.error,
            noise=slopes.blur,
            size=slopes.size,
            roundoff=roundoff,
            scale_error=along,
        )
        if differs:
            _locate(measure, function, index, step, call)
        findings.measures.append(measure)
