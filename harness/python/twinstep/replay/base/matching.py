"""Says which of head's elements each tensor of base is: by name, or by the user's map."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from ...support import models

Shapes = Mapping[str, Sequence[int]]
#: From head's tensors by name, those of base that have another name or arrangement.
Map = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]


class Mismatch(RuntimeError):
    """The two models cannot be laid side by side."""


@dataclass(frozen=True)
class _Source:
    """Flat positions in one of head's tensors, and where they go. None stands for all, in order."""

    name: str
    in_head: torch.Tensor | None = None
    in_base: torch.Tensor | None = None


def nearest_name(name: str, candidates: Sequence[str]) -> str | None:
    """The one that is the same but for a prefix; the shortest such, if that is a single one."""
    ours = models.plain_name(name).split(".")
    for dropped in (0, 1):  # then without the candidate's own first word, such as stage0
        gaps = {}
        for each in candidates:
            theirs = models.plain_name(each).split(".")[dropped:]
            common = min(len(ours), len(theirs))
            if common > dropped and ours[-common:] == theirs[-common:]:
                gaps[each] = abs(len(ours) - len(theirs))
        if gaps:
            best = [each for each, gap in gaps.items() if gap == min(gaps.values())]
            return best[0] if len(best) == 1 else None
    return None


class Matching:
    def __init__(
        self, model: torch.nn.Module, head: Shapes, tied: Mapping[str, str], given_map: Map | None
    ) -> None:
        """`tied` has the further names of head's tensors, each with the first."""
        self._head = head
        self._sources: dict[torch.Tensor, list[_Source]] = {}
        self._copies: dict[str, torch.Tensor] = {}  # of head's, where base has only one for several
        named = dict(model.named_parameters(remove_duplicate=False))
        if any(map(torch.nn.parameter.is_lazy, named.values())):
            raise Mismatch(
                "base's lazy modules have no weights yet; call its model once before you make the "
                "optimizer"
            )
        for name, sources in (_read_map(given_map, head, named) if given_map else {}).items():
            self._sources[named[name]] = sources
        mapped = set(self._sources)
        candidates = [*head, *tied]
        for name, tensor in named.items():
            found = name if name in candidates else nearest_name(name, candidates)
            found = tied.get(found or "", found or "")
            if tensor in mapped or found not in head or tuple(head[found]) != tensor.shape:
                continue
            if self._sources.setdefault(tensor, [_Source(found)])[0].name != found:
                self._copies[found] = tensor

    def require(self, base_trains: Mapping[str, torch.Tensor], head_trains: Sequence[str]) -> None:
        used = {each.name for sources in self._sources.values() for each in sources}
        lonely = {
            "head": [name for name in head_trains if name not in used | self._copies.keys()],
            "base": [name for name, each in base_trains.items() if each not in self._sources],
        }
        shapes = {
            "head": self._head,
            "base": {key: each.shape for key, each in base_trains.items()},
        }
        findings = [
            f"{side}'s {names[0]} {list(shapes[side][names[0]])}"
            + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            for side, names in lonely.items()
            if names
        ]
        if findings:
            raise Mismatch(
                f"there is no twin of the same name and shape for {', nor for '.join(findings)}; "
                "say what is what with --map FILE.py:FUNCTION"
            )

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(self._sources)

    def sources_of(self, tensor: torch.Tensor) -> list[str]:
        return [each.name for each in self._sources.get(tensor, ())]

    def notices(self) -> list[str]:
        firsts = [each[0].name for each in self._sources.values() if each[0].in_head is None]
        return [
            *(f"base ties {name} to another tensor, and head does not" for name in self._copies),
            *{
                f"head ties two of base's tensors in {one}"
                for one in firsts
                if firsts.count(one) > 1
            },
        ]

    def to_base(
        self, tensor: torch.Tensor, head: Mapping[str, torch.Tensor]
    ) -> torch.Tensor | None:
        """Head's values, arranged as base's `tensor` is. None if `head` has none of them."""
        sources = [each for each in self._sources.get(tensor, ()) if each.name in head]
        if not sources or sources[0].in_head is None:
            return head[sources[0].name] if sources else None
        result = head[sources[0].name].new_zeros(tensor.numel())
        for each in sources:
            result[each.in_base] = head[each.name].flatten()[each.in_head].to(result.dtype)
        return result.view(tensor.shape)

    def to_head(
        self, base: Mapping[torch.Tensor, torch.Tensor], rest: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Base's values by tensor, under the names of `rest`, which fills what base lacks."""
        result: dict[str, torch.Tensor] = {}
        for tensor, sources in self._sources.items():
            for each in (one for one in sources if one.name in rest):
                value = base[tensor].cpu()
                if each.in_head is None:
                    result.setdefault(each.name, value)
                    continue
                if each.name not in result:
                    result[each.name] = rest[each.name].to(value.dtype, copy=True)
                result[each.name].view(-1)[each.in_head] = value.flatten()[each.in_base]
        copies = {name: base[each].cpu() for name, each in self._copies.items() if name in rest}
        return copies | result


def _read_map(
    given: Map, head: Shapes, base: Mapping[str, torch.Tensor]
) -> dict[str, list[_Source]]:
    """The map is run on tensors that hold each element's number, which shows where it goes."""
    names, counts = list(head), [math.prod(each) for each in head.values()]
    ends = torch.tensor(counts).cumsum(0)
    numbers = torch.arange(sum(counts), dtype=torch.float64)

    def apply(values: torch.Tensor) -> Mapping[str, torch.Tensor]:
        pieces = zip(names, values.clone().split(counts), strict=True)
        try:
            return dict(given({name: each.view(tuple(head[name])) for name, each in pieces}))
        except Exception as error:  # the user's code may raise anything
            raise Mismatch(
                f"the map failed on head's tensors, such as {names[0]} ({error!r})"
            ) from error

    probes = apply(numbers.cos())
    sources: dict[str, list[_Source]] = {}
    for key, found in apply(numbers).items():
        name = key if key in base else nearest_name(key, list(base))
        if name is None and key in head:  # it was passed through, and may be used elsewhere
            continue
        if name is None:
            raise Mismatch(f"the map gives {key}, and base has no such tensor")
        if not torch.is_tensor(found) or found.shape != base[name].shape:
            shape = list(getattr(found, "shape", ()))
            raise Mismatch(f"the map gives {key} {shape}, and base has {list(base[name].shape)}")
        if found.dtype != torch.float64 or not found.cos().allclose(probes[key], 0, 1e-12):
            raise Mismatch(f"the map computes with {key}; it may only move elements")
        flat = found.flatten().long()
        owners = torch.bucketize(flat, ends, right=True)
        sources[name] = []
        for owner in owners.unique().tolist():
            where = (owners == owner).nonzero().flatten()
            begin = int(ends[owner]) - counts[owner]
            sources[name].append(_Source(names[owner], flat[where] - begin, where))
    return sources
