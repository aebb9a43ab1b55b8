"""Makes the ranks' tensors whole, one at a time, and compares those that should be equal."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from ...support.ranks import from_every_rank, from_rank, own_rank
from .parts import Part

#: The kinds of tensors whose replicas are compared, in the order in which a step makes them.
COMPARED = ("weights", "raw_grad", "grad", "applied_grad", "updated", "working")


@dataclass(frozen=True)
class Difference:
    """Between two ranks' copies of a tensor."""

    kind: str
    tensor: str
    ranks: tuple[int, int]
    distance: float
    size: float


def exchange(
    parts: Mapping[str, Part],
    tensors: Mapping[str, Mapping[str, torch.Tensor]],
    receive: Callable[[str, str, torch.Tensor], None] | None,
    leaders: Collection[int],
) -> list[Difference]:
    """All ranks call this together, with their `tensors` by name and kind. On the `leaders` it
    calls `receive(name, kind, whole)`, if there is one. Returns the differences that any found."""
    rank, differences = own_rank(), []
    formats = {
        name: {kind: each.dtype for kind, each in kinds.items()} for name, kinds in tensors.items()
    }
    for name, kind, dtype, holders in _schedule(from_every_rank(formats)):
        own = None
        if rank in holders:
            part = parts[name].working if kind == "working" else None
            own = (part or parts[name]).assemble(tensors[name].get(kind), dtype).detach().cpu()
        first = own
        if (kind in COMPARED and len(holders) > 1) or not {*leaders} <= {*holders}:
            # Pickling a view would send all of its storage.
            first = from_rank(
                holders[0], own.clone() if own is not None and rank == holders[0] else None
            )
        if own is not None and first is not None and kind in COMPARED and not _same(own, first):
            fits = own.shape == first.shape
            distance = float((own.double() - first).nan_to_num().norm()) if fits else math.inf
            size = max(float(each.double().nan_to_num().norm()) for each in (own, first))
            differences.append(Difference(kind, name, (holders[0], rank), distance, size))
        if rank in leaders and receive is not None:
            receive(name, kind, first)
    return [each for found in from_every_rank(differences) for each in found]


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(a.shape == b.shape and torch.equal(a.nan_to_num(), b.nan_to_num()))


def _schedule(
    formats: Sequence[Mapping[str, Mapping[str, torch.dtype]]],
) -> Iterator[tuple[str, str, torch.dtype, list[int]]]:
    """A rank whose shard is empty may lack a kind, and must still take part."""
    for name in dict.fromkeys(name for each in formats for name in each):
        holders = [rank for rank, each in enumerate(formats) if name in each]
        kinds = {kind: dtype for rank in holders for kind, dtype in formats[rank][name].items()}
        for kind, dtype in kinds.items():
            yield name, kind, dtype, holders
