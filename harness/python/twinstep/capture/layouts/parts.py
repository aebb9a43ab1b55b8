"""What one rank holds of one tensor of the model."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

#: A module, and its name for one of its parameters.
Place = tuple[torch.nn.Module, str]


def is_on_mesh(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's own elements."""
    return tensor._local_tensor if is_on_mesh(tensor) else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank of a DTensor's mesh must call this together."""
    if not is_on_mesh(tensor):
        return tensor
    with torch.no_grad():
        gathered = tensor.to(tensor.device_mesh.device_type).full_tensor()  # it may be offloaded
    return gathered.wait() if hasattr(gathered, "wait") else gathered


def is_flat(tensor: torch.Tensor) -> bool:
    """FSDP1's parameters, whose shapes and gradients come and go during a step."""
    return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_shard_param_infos")


@dataclass(eq=False)
class Part:
    """A plain tensor, or a DTensor."""

    held: torch.Tensor  # what an optimizer steps
    shape: tuple[int, ...]  # of the whole
    places: list[Place] = field(default_factory=list)  # several if it is tied
    shards: int = 1  # that it is cut into
    #: A library promises that all ranks which have the tensor have the same one.
    managed: bool = False
    working: "Part | None" = None  # the copy that passes read, where `held` has master weights

    def assemble(self, like_held: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """The whole of its weights, its gradient or a slot. None stands for zeros."""
        return whole(torch.zeros_like(self.held, dtype=dtype) if like_held is None else like_held)


@dataclass(eq=False)
class FlatPart(Part):
    """A run of elements in a flat buffer, which it shares with other tensors."""

    begin_in_held: int = 0
    begin_in_whole: int = 0
    count: int = 0
    group: dist.ProcessGroup | None = None  # of the ranks that hold the other runs

    def assemble(self, like_held: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        result = torch.zeros(self.shape, dtype=dtype, device=self.held.device)
        if like_held is not None and self.count:
            own = like_held.detach().flatten().narrow(0, self.begin_in_held, self.count)
            result.view(-1).narrow(0, self.begin_in_whole, self.count).copy_(own)
        if self.shards > 1:
            if "gloo" not in dist.get_backend(self.group):  # an offloaded shard, under NCCL
                result = result.cuda()
            dist.all_reduce(result, group=self.group)
        return result


@dataclass(eq=False)
class CutPart(Part):
    """A plain tensor that a library has cut, and knows how to join."""

    #: from this rank's piece to the whole
    join: Callable[[torch.Tensor], torch.Tensor] | None = None

    def assemble(self, like_held: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        assert self.join is not None
        return self.join(super().assemble(like_held, dtype).detach())
