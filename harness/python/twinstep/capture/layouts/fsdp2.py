"""What `fully_shard` knows of a model's parameters."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .parts import Place


class Sharded(NamedTuple):
    places: list[Place]
    state: Any  # its FSDPParam
    compute: torch.dtype | None  # that a pass reads it in, if not its own

    @property
    def unsharded(self) -> torch.Tensor | None:
        """The leaf of a pass's graph. It exists from the first pass on."""
        return getattr(self.state, "_unsharded_param", None)


def sharded_in(model: torch.nn.Module) -> Iterator[Sharded]:
    modules = (each for each in model.modules() if hasattr(each, "_get_fsdp_state"))
    for state in dict.fromkeys(each._get_fsdp_state() for each in modules):
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            for each in group.fsdp_params:
                info = each._module_info
                shared = zip(info.shared_modules, info.shared_param_names, strict=True)
                places = [(info.module, info.param_name), *shared]
                yield Sharded(places, each, group.mp_policy.param_dtype)


def is_cut_by_rows(tensor: torch.Tensor) -> bool:
    """Of a DTensor: whether it is cut as `fully_shard` does by default. It may have replicas."""
    *outer, inner = tensor.placements
    is_plain = type(inner).__name__ == "Shard" and inner.dim == 0
    return is_plain and all(each.is_replicate() for each in outer)


def row_bounds(tensor: torch.Tensor) -> list[int]:
    """Where each rank's rows of such a tensor begin, and where the last one's end."""
    count = tensor.device_mesh.shape[-1]
    return [min(rank * -(-len(tensor) // count), len(tensor)) for rank in range(count + 1)]


def first_row(tensor: torch.Tensor) -> int:
    """This rank's."""
    return row_bounds(tensor)[int(tensor.device_mesh.get_coordinate()[-1])]
