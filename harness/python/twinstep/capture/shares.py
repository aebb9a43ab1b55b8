"""Gathers what each rank has seen of a step's passes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from ..support import models
from ..support.documents import Piece
from ..support.ranks import from_every_rank, own_rank
from .evidence import Backward, Use
from .layouts.layout import Layout
from .layouts.parts import whole
from .layouts.pipeline import Stages, joined
from .step import Step


@dataclass
class Share:
    """What each rank sends to the one that writes."""

    rank: int
    backwards: list[Backward]
    given: list[Piece]
    targets: list[torch.Tensor]
    micro_batches: int
    loss: float | None
    fingerprints: list[list[float]]
    peers: set[int]  # that should have the same inputs
    pipeline: tuple[int, ...] = ()  # its ranks
    reduced: bool = True  # backward itself averaged the ranks' gradients, or there is one rank


def gather_shares(step: Step, layout: Layout, trained: Mapping[str, torch.Tensor]) -> list[Share]:
    """By rank. The step's modules and parameters are replaced by their names, which can travel."""
    paths = {module: path for path, module in layout.model.named_modules()}
    names = {each: name for name, each in trained.items()}
    for backward in step.backwards:
        for use in [each for each in backward.uses if each.module not in paths]:
            backward.uses.remove(use)
            backward.hidden |= set(use.module.parameters())
            backward.weightings = {}
        for use in backward.uses:
            use.module = paths[use.module]
            use.dropped = {names[each] for each in use.dropped if each in names}
            if layout.sharded:
                _as_the_twin_needs_it(use, layout.compute)
        if layout.sharded:  # whose leaves are other tensors than the optimizer's
            backward.hidden, backward.direct = set(names) if backward.direct else set(), {}
        backward.arrivals = {names[k]: each for k, each in backward.arrivals.items() if k in names}
        backward.held = {names[key]: each for key, each in backward.held.items() if key in names}
        backward.hidden = {names[each] for each in backward.hidden if each in names}
        backward.direct = {
            names[key]: each for key, each in backward.direct.items() if key in names
        }

    if step.heard is not None:
        step.heard.paths = {each: models.plain_name(path) for each, path in paths.items()}
        if step.heard.passes and (layout.peers or layout.stages):
            step.heard.passes = []
            step.heard.notices.add(
                "a rank has only a part of each pass, so no module was held against a plain one"
            )

    own = Share(
        rank=own_rank(),
        backwards=step.backwards,
        given=step.given,
        targets=step.targets,
        micro_batches=step.given_batches
        or (sum(each.reaches_weights for each in step.backwards) or len(step.backwards))
        + step.discarded,
        loss=step.loss,
        fingerprints=[] if layout.sharded else step.fingerprints,
        peers=layout.peers,
    )
    if layout.stages:
        own.pipeline = tuple(
            dist.get_process_group_ranks(layout.stages[0].group or dist.group.WORLD)
        )
    return from_every_rank(own)


def _as_the_twin_needs_it(use: Use, compute: torch.dtype | None) -> None:
    def plain(tensor: torch.Tensor) -> torch.Tensor:
        narrowed = compute is not None and tensor.is_floating_point()
        return whole(tensor).to(compute) if narrowed else whole(tensor)

    use.module = models.plain_name(use.module)
    use.args, use.kwargs = models.copied((use.args, use.kwargs), plain)
    use.named, use.cotangents = models.copied((use.named, use.cotangents), whole)
    use.buffers = {models.plain_name(key): whole(each) for key, each in use.buffers.items()}


def with_different_data(shares: Sequence[Share], stages: Stages | None) -> list[Share]:
    """One share for each pipeline, if there are `stages`, and for each set of peers."""
    if stages is not None:
        pipelines = {each.pipeline: [shares[rank] for rank in each.pipeline] for each in shares}
        shares = []
        for ranks in pipelines.values():
            backwards = [backward for each in ranks for backward in each.backwards]
            backwards = joined(backwards, len(stages), stages)
            losses = [each.loss for each in ranks if each.loss is not None]
            loss = sum(losses) if losses else None
            shares.append(
                replace(ranks[0], backwards=backwards, micro_batches=len(backwards), loss=loss)
            )
    kept: list[Share] = []
    for share in shares:
        if not any(each.rank in share.peers and same_inputs(each, share) for each in kept):
            kept.append(share)
    return kept


def same_inputs(a: Share, b: Share) -> bool:
    ours, theirs = (
        [
            tensor.cpu()
            for backward in each.backwards
            for use in backward.uses
            for _, tensor in models.tensors_in(use.named)
        ]
        for each in (a, b)
    )
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
