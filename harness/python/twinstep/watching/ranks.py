"""A process group of the watching's own. A rank that never comes delays the others only once."""

import json
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from ..support.ranks import own_rank, world_size

T = TypeVar("T")

_LONGEST_WAIT = timedelta(seconds=180)
_MESSAGE_BYTES = 4096


def _packed(value: object) -> torch.Tensor:
    text = json.dumps(value).encode().ljust(_MESSAGE_BYTES)
    if len(text) > _MESSAGE_BYTES:
        raise ValueError("a rank has too much to tell")
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


class Ranks:
    """Its messages are JSON. Once one rank drops this, the others' calls raise."""

    def __init__(self) -> None:
        self.rank, self.size = own_rank(), world_size()
        if self.size > 1:
            store = dist.PrefixStore("twinstep", dist.distributed_c10d._get_default_store())
            self._group = dist.ProcessGroupGloo(store, self.rank, self.size, _LONGEST_WAIT)

    def to_first(self, own: T) -> list[T]:
        """Empty on the other ranks."""
        if self.size == 1:
            return [own]
        packed = _packed(own)
        every = [torch.empty_like(packed) for _ in range(self.size if self.rank == 0 else 0)]
        self._group.gather([every] if every else [], [packed], dist.GatherOptions()).wait()
        return [json.loads(bytes(each.tolist())) for each in every]

    def from_first(self, own: T) -> T:
        if self.size == 1:
            return own
        packed = _packed(own)
        self._group.broadcast([packed]).wait()
        found: T = json.loads(bytes(packed.tolist()))
        return found

    def mean(self, own: torch.Tensor) -> torch.Tensor:
        total = own.to("cpu", copy=True)
        if self.size > 1:
            self._group.allreduce([total]).wait()
        return total / self.size
