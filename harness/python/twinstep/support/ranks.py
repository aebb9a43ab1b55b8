"""Sends objects between ranks, and keeps a replay from talking to them."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from .operators import intercept_operators, operators_of

T = TypeVar("T")

_LONGEST_WAIT = timedelta(hours=12)  # for rank 0, while it replays a step
_side_groups: "WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]" = WeakKeyDictionary()


class TalksToRanks(RuntimeError):
    """Code that ran on one rank alone has called a collective."""


def world_size() -> int:
    return int(dist.get_world_size()) if dist.is_initialized() else 1


def own_rank() -> int:
    return int(dist.get_rank()) if dist.is_initialized() else 0


def is_first_on_its_machine() -> bool:
    return own_rank() == 0 or os.environ.get("LOCAL_RANK") == "0"


def spans_machines() -> bool:
    """As torchrun says it, before there is a process group."""
    ranks = os.environ.get("WORLD_SIZE")
    return os.environ.get("LOCAL_WORLD_SIZE", ranks) != ranks


def side_group() -> "dist.ProcessGroup":
    """Of all ranks, which must first ask for it together. The script's own group has the script's
    time limit, and under NCCL it would send objects through whichever GPU is current."""
    if dist.group.WORLD not in _side_groups:
        _side_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
    return _side_groups[dist.group.WORLD]


def leave_side_group() -> None:
    """A rank that waits for this one there then raises."""
    if dist.is_initialized() and (group := _side_groups.pop(dist.group.WORLD, None)) is not None:
        dist.destroy_process_group(group)


def from_every_rank(own: T) -> list[T]:
    every = [own] * world_size()
    if len(every) > 1:
        dist.all_gather_object(every, own, side_group())
    return every


def from_rank(rank: int, own: T) -> T:
    box = [own]
    if world_size() > 1:
        dist.broadcast_object_list(box, rank, side_group())
    return box[0]


@contextmanager
def alone() -> Iterator[None]:
    """The other ranks are waiting, so a collective would hang. It raises TalksToRanks instead."""

    def refuse(*_: object) -> None:
        raise TalksToRanks("it talks to other ranks")

    with ExitStack() as stack:
        if world_size() > 1:
            intercept_operators(stack, operators_of("c10d"), refuse)
        yield
