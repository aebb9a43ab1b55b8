"""The elements of each tensor whose update is judged, and a gradient in little room.

Under FSDP2 each rank's copy has the shape of the whole one, with zeros for what others hold.
"""

import random
from typing import NamedTuple

import torch

from ..copies import Copies
from ..layouts.fsdp2 import first_row, row_bounds
from ..layouts.parts import is_on_mesh, local
from .sketches import norm_of, sketch

_RUN = 256  # elements in a row, which is a block of an 8-bit optimizer
_RUNS = 16


class Digest(NamedTuple):
    elements: torch.Tensor
    sketch: torch.Tensor
    norms: torch.Tensor  # [2]: the true one, and that which PyTorch finds in fp32


class Elements(Copies):
    """A gradient's copy is a Digest in one vector of fp64, so that it can be scaled as one."""

    def __init__(self) -> None:
        self._indices: dict[torch.Tensor, torch.Tensor] = {}

    def prefer_rows(self, table: torch.Tensor, rows: torch.Tensor) -> None:
        """Half of the runs go there, since an embedding's other rows get no gradient."""
        if table not in self._indices:
            self._indices[table] = _choose(table, (rows.unique() * table.shape[1]).tolist())

    def weights(self, parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        if parameter not in self._indices:
            self._indices[parameter] = _choose(parameter, [])
        own = local(tensor.detach())
        indices = self._indices[parameter].to(own.device)
        if not is_on_mesh(parameter):
            return own.take(indices)
        indices = indices - first_row(parameter) * parameter.shape[1:].numel()
        is_own = (indices >= 0) & (indices < own.numel())
        return own.new_zeros(len(indices)).masked_scatter(is_own, own.take(indices[is_own]))

    def gradient(self, parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        own = local(tensor.detach()).to_dense()
        norm = norm_of(own)
        in_fp32 = own.norm().double().view(1) if own.dtype == torch.float32 else norm
        place = (first_row(parameter), len(parameter)) if is_on_mesh(parameter) else ()
        elements = self.weights(parameter, own).double()
        return torch.cat([elements, sketch(own, *place), norm, in_fp32])

    def applied(self, parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        return self.weights(parameter, local(tensor).to_dense())

    def fingerprint(self, parameter: torch.Tensor) -> torch.Tensor:
        return self.weights(parameter, parameter)

    def elements(self, parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        return self.digest(parameter, gradient).elements.to(parameter.dtype)

    def digest(self, parameter: torch.Tensor, gradient: torch.Tensor) -> Digest:
        count = len(self._indices[parameter])
        return Digest(gradient[:count], gradient[count:-2], gradient[-2:].abs())


def _choose(tensor: torch.Tensor, preferred: list[int]) -> torch.Tensor:
    """The first run, the last, which may be short, and others at random; and each shard's last."""
    count = -(-tensor.numel() // _RUN)
    chance = random.Random(str(tuple(tensor.shape)))
    runs = {0, count - 1}
    runs |= {each // _RUN for each in chance.sample(preferred, min(len(preferred), _RUNS // 2))}
    while len(runs) < min(count, _RUNS):
        runs.add(chance.randrange(count))
    ends = row_bounds(tensor)[1:] if is_on_mesh(tensor) else []
    runs |= {(end * tensor.shape[1:].numel() - 1) // _RUN for end in ends}
    indices = (torch.tensor(sorted(runs))[:, None] * _RUN + torch.arange(_RUN)).flatten()
    return indices[indices < tensor.numel()].to(tensor.device)
