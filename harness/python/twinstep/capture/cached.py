"""A loss on cached outputs runs each pass twice: without gradients for the loss, and with them for
backward. The gradient is the loss's derivative only if the second repeats the first."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..support import models
from ..support.formats import roundoff
from ..trace.measures import Measure
from .layouts.parts import local

# Without a graph PyTorch may take other kernels. A whole pass is allowed this many roundings.
_ROUNDINGS = 16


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
