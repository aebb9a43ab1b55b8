"""Discrete choices, such as a router's. Where two scores nearly tie, either choice is right, so an
oracle takes the subject's."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from ...support.patching import wrap

# A whole model's scores may be off by this many roundings, since they carry the noise of all
# layers before them. A router's choice is judged more finely in its own module.
_NEAR_TIE = 64
MOST_SCORES = 1 << 22


@dataclass(frozen=True)
class Choice:
    scores: torch.Tensor
    indices: torch.Tensor


def watch_topk(
    stack: ExitStack,
    on_choice: Callable[[torch.Tensor, torch.return_types.topk], torch.Tensor | None],
) -> None:
    """`on_choice(scores, result)` may return indices that replace those of the result. It sees the
    calls that choose along the last dimension."""

    def topk(
        original: Callable[..., torch.return_types.topk], *args: Any, **kwargs: Any
    ) -> torch.return_types.topk:
        result = original(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        scores = args[0] if args else kwargs["input"]
        dim = args[2] if len(args) > 2 else kwargs.get("dim", -1)
        plain = type(scores) is torch.Tensor and scores.is_floating_point() and scores.dim() > 0
        if not plain or dim not in (-1, scores.dim() - 1):
            return result
        indices = on_choice(scores, result)
        return result if indices is None else type(result)((scores.gather(-1, indices), indices))

    for owner in (torch, torch.Tensor):
        wrap(stack, owner, "topk", topk)


def regret(scores: torch.Tensor, best: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """By how much each row's chosen scores fall short of the `best` ones."""
    chosen = scores.detach().double().gather(-1, indices.to(scores.device))
    return (best.detach().double().sort().values - chosen.sort().values).nan_to_num(0).abs().sum(-1)


def replay_near_ties(stack: ExitStack, choices: Sequence[Choice], roundoff: float) -> None:
    """A choice is found by its scores, so the order of the calls does not matter."""

    def choose(scores: torch.Tensor, result: torch.return_types.topk) -> torch.Tensor | None:
        own = scores.detach().cpu().double().nan_to_num(0, 0, 0)
        alike = [
            each
            for each in choices
            if (each.scores.shape, each.indices.shape) == (scores.shape, result.indices.shape)
        ]
        if not alike:
            return None
        nearest = min(alike, key=lambda each: float((each.scores.nan_to_num(0, 0, 0) - own).norm()))
        indices = nearest.indices.to(scores.device)
        tie = regret(scores, result.values, indices).cpu() <= _NEAR_TIE * roundoff * own.abs().amax(
            -1
        )
        return indices.where(tie.to(scores.device)[..., None], result.indices)

    if choices:
        watch_topk(stack, choose)
