"""A loss on cached outputs runs each pass twice: without gradients for the loss, and with them for
backward. The gradient is the loss's derivative only if the second repeats the first, and gets
the gradient that the loss gave the first."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from ..support import models
from ..support.formats import roundoff
from ..trace.measures import Measure
from .layouts.parts import local
from .sampling.sketches import RIGHT, project

# Without a graph PyTorch may take other kernels. A whole pass is allowed this many roundings.
_ROUNDINGS = 16
_MOST_ROWS = 256  # of one output, that are looked for among the cached ones
_NARROWEST_ROW = 4  # fewer numbers may point the same way by chance
_EXACT = "donot_use_mm_for_euclid_dist"


@dataclass(frozen=True)
class PassSketch:
    inputs: Hashable
    site: str
    output: torch.Tensor  # the norm of its first output, and three projections of it


def _sketch(tensor: torch.Tensor) -> torch.Tensor:
    values = local(tensor.detach()).to_dense().flatten().double().nan_to_num(0, 0, 0)
    angles = torch.arange(len(values), dtype=torch.float64, device=values.device)
    return torch.stack([values.norm(), *(values @ (angles * k).cos() for k in (1, 2, 3))]).cpu()


def sketch_pass(
    module: torch.nn.Module, site: str, arguments: object, outputs: Mapping[str, torch.Tensor]
) -> PassSketch | None:
    output = next((each for each in outputs.values() if each.is_floating_point()), None)
    real = (each for _, each in models.tensors_in(arguments) if not each.is_complex())
    inputs = module, *(tuple(_sketch(each).tolist()) for each in real)
    return None if output is None else PassSketch(inputs, site, _sketch(output))


def measure_repeats(
    first: Sequence[PassSketch], again: Sequence[PassSketch], dtype: torch.dtype
) -> Iterator[Measure]:
    """Nothing unless some pass is seen to be repeated."""
    unit, repeated = roundoff(dtype), Counter(each.inputs for each in again)
    sites = {each.site for each in first if each.inputs in repeated}
    for each in (one for one in first if one.site in sites):
        size = float(each.output[0])
        twins = (one.output for one in again if one.inputs == each.inputs)
        error = min((float((one - each.output).norm()) for one in twins), default=size)
        quantity = "cached output" + ", which no backward follows" * (each.inputs not in repeated)
        noise = _ROUNDINGS * unit * size
        yield Measure("", "forward", quantity, "first_pass", error=error, noise=noise, size=size)


class CachedRows:
    """The tensors that a loss ended at, with their gradients, each as sketches of its rows."""

    def __init__(self) -> None:
        self._leaves: dict[int, tuple[int, torch.Tensor, torch.Tensor]] = {}
        self._arrived: list[tuple[torch.Tensor, torch.Tensor]] = []

    def see_loss(self, leaves: Iterable[torch.Tensor]) -> None:
        """After a backward that reached no weights."""
        for each in leaves:
            if _has_rows(each) and each.grad is not None and each.grad.layout == torch.strided:
                directions = functional.normalize(_rows(each.grad), eps=1e-300)
                self._leaves[id(each)] = each.shape[-1], _rows(each), directions

    def watch(self, output: object) -> None:
        """Of a module around the model, such as one that pools: that may be what was cached."""

        def keep(value: torch.Tensor, gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                self._arrived.append((value, gradient.detach().clone()))

        for _, each in models.tensors_in(output) if self._leaves else ():
            if each.grad_fn is not None and _has_rows(each):
                each.register_hook(partial(keep, each.detach()))

    def take_watched(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Those outputs, each with the gradient that it has got."""
        arrived, self._arrived = self._arrived, []
        return arrived

    def measure(
        self, output: torch.Tensor, gradient: torch.Tensor, dtype: torch.dtype
    ) -> Iterator[Measure]:
        """A script may change a cached gradient as it likes. But a row that is among the cached
        ones, and is handed the very gradient of one, must be that one."""
        if not _has_rows(output) or gradient.shape != output.shape:
            return
        alike = [each[1:] for each in self._leaves.values() if each[0] == output.shape[-1]]
        if not alike:
            return
        values, directions = map(torch.cat, zip(*alike, strict=True))
        stride = -(-output.shape[:-1].numel() // _MOST_ROWS)
        own, given = _rows(output, stride), _rows(gradient, stride)
        distances, sizes = torch.cdist(own, values, compute_mode=_EXACT), own.norm(dim=1)
        unit = max(roundoff(dtype), roundoff(gradient.dtype))
        turns = torch.cdist(
            functional.normalize(given, eps=1e-300), directions, compute_mode=_EXACT
        )
        is_its_gradient = (turns <= 4 * unit) & given.any(1, keepdim=True)
        tells = is_its_gradient.any(1) & (distances.amin(1) <= _ROUNDINGS * unit * sizes)
        if tells.any():
            error = float(distances.masked_fill(~is_its_gradient, math.inf).amin(1)[tells].norm())
            size, quantity = float(sizes[tells].norm()), "cached output whose gradient it is handed"
            noise = _ROUNDINGS * unit * size
            yield Measure(
                "", "forward", quantity, "first_pass", error=error, noise=noise, size=size
            )


def _has_rows(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not is_plain or not tensor.is_floating_point() or tensor.dim() < 2 or not tensor.numel():
        return False
    return bool(tensor.shape[-1] >= _NARROWEST_ROW)


def _rows(tensor: torch.Tensor, stride: int = 1) -> torch.Tensor:
    return project(tensor.detach().flatten(0, -2)[::stride], RIGHT).nan_to_num(0, 0, 0).cpu()
