"""Joins what the ranks of FSDP2 have kept of a sampled step. No rank gathers a tensor for that."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from ...support.ranks import from_every_rank
from ..step import Step

_DIGESTS = ("raw", "gradient", "carried")


def join_shards(step: Step, trained: Mapping[str, torch.Tensor]) -> None:
    """Every rank calls this together, and is left with the copies of an unsharded trainer."""
    for each in trained.values():
        step.gradient[each] = step.gradient_of(each)
    _bound_what_was_held(step)
    own: dict[tuple[str, str], torch.Tensor | None] = {}
    for name, each in trained.items():
        tables = {kind: getattr(step, kind) for kind in (*_DIGESTS, "updated")}
        own |= {(name, kind): table[each] for kind, table in tables.items() if each in table}
        if (update := step.updates.get(each)) is not None:
            own |= {(name, "weights"): update.weights, (name, "applied"): update.applied}
            own |= {(name, f"{slot} before"): one for slot, one in update.slots_before.items()}
            own |= {(name, f"{slot} after"): one for slot, one in update.slots_after.items()}
    mesh = next(iter(trained.values())).device_mesh
    joined = _added_up({key: each for key, each in own.items() if each is not None}, mesh)
    for (name, kind), whole in joined.items():
        each = trained[name]
        if kind in (*_DIGESTS, "updated"):
            getattr(step, kind)[each] = whole
        elif kind in ("weights", "applied"):
            setattr(step.updates[each], kind, whole)
        else:
            slot, when = kind.split()
            getattr(step.updates[each], f"slots_{when}")[slot] = whole


def _bound_what_was_held(step: Step) -> None:
    """A rank has seen only its shard of the running sum, or none while FSDP2 kept that."""
    sums: dict[torch.Tensor, float] = {}
    for backward in step.backwards:
        sums |= {key: sums.get(key, 0) + float(one[-1]) for key, one in backward.arrivals.items()}
        backward.held = dict(sums)


def _added_up(
    own: Mapping[tuple[str, str], torch.Tensor], mesh: "dist.DeviceMesh"
) -> dict[tuple[str, str], torch.Tensor]:
    """Over the ranks that hold different shards. The norms that end a digest add as squares."""
    forms = {key: (len(each), each.dtype) for key, each in own.items()}
    forms = {key: form for told in from_every_rank(forms) for key, form in told.items()}
    sizes = [size for size, _ in forms.values()]
    flat = torch.zeros(sum(sizes), dtype=torch.float64, device=mesh.device_type)
    parts = dict(zip(forms, flat.split(sizes), strict=True))
    norms = [each[-2:] for (_, kind), each in parts.items() if kind in _DIGESTS]
    for key, each in own.items():
        parts[key].copy_(each)
    torch._foreach_pow_(norms, 2)
    dist.all_reduce(flat, group=mesh.get_group(mesh.ndim - 1))
    torch._foreach_sqrt_(norms)
    return {key: parts[key].to("cpu", dtype, copy=True) for key, (_, dtype) in forms.items()}
