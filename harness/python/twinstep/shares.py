"""Gathers what each rank has seen of a step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from .objectives.evidence import Backward
from .step import Step


@dataclass
class Share:
    """What each rank sends to the one that writes."""

    backwards: list[Backward]
    given: list[Any]
    targets: list[Any]
    micro_batches: int
    loss: float | None
    fingerprints: list[list[float]]
    reduced: bool  # backward itself averaged the ranks' gradients, or there is one rank


def gather_shares(
    step: Step, model: Any, trained: Mapping[str, Any], under_ddp: bool
) -> list[Share]:
    """By rank. The step's modules and parameters are replaced by their names, which can travel."""
    paths = {module: path for path, module in model.named_modules()}
    names = {each: name for name, each in trained.items()}
    for backward in step.backwards:
        for use in [each for each in backward.uses if each.module not in paths]:
            backward.uses.remove(use)
            backward.leaked |= set(use.module.parameters())
            backward.kind = "unknown"
        for use in backward.uses:
            use.module = paths[use.module]
        backward.leaked = {names[each] for each in backward.leaked if each in names}

    ranks = dist.get_world_size() if dist.is_initialized() else 1
    own = Share(
        backwards=step.backwards,
        given=step.given,
        targets=step.targets,
        micro_batches=step.given_batches or len(step.backwards) + step.discarded,
        loss=step.loss,
        fingerprints=step.fingerprints,
        reduced=under_ddp or ranks == 1,
    )
    if not own.reduced:
        step.raw = {}  # which is this rank's alone, until the script reduces it
    shares = [own] * ranks
    if ranks > 1:
        dist.all_gather_object(shares, own)
    return shares
