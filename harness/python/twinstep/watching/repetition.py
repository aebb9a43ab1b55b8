"""Runs a step's passes again before its update. harness/spec/watching.h explains the fields."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..capture.evidence import Use
from ..capture.layouts.parts import is_flat, is_on_mesh
from ..recording.laws.finite import origin_in_pass
from ..recording.laws.probe import probing
from ..support import models
from ..support.causes import cause_of
from ..support.draws import Draws
from ..support.formats import roundoff
from .elements import row_of, stacked
from .passes import KeptPass
from .ranks import Ranks
from .readings import Track

_FEWEST_EXAMPLES = 3


@dataclass
class Repetition:
    obstacle: str = ""
    factor: float = 1
    residual: float = 0
    roundoff: float = 0
    tensor: str = ""
    origin: str = ""
    module: str | None = None
    site: str = ""
    example: int | None = None
    micro_batch: int = 0
    rank: int | None = None
    pull: float = 0


def use_of(kept: KeptPass) -> Use:
    module = models.unwrapped(kept.module)
    named = models.named_arguments(module, kept.args, kept.kwargs)
    return Use(
        module,
        kept.args,
        kept.kwargs,
        named,
        buffers={},
        modes=[],
        autocast=kept.autocast,
        compiled=False,
        draws=Draws(),
        site="",
        cotangents=kept.cotangents,
        sizes={},
    )


@contextmanager
def same_draws(kept: KeptPass) -> Iterator[None]:
    on_gpu = kept.random_states[1:]
    with torch.random.fork_rng(devices=[torch.cuda.current_device() for _ in on_gpu]):
        torch.set_rng_state(kept.random_states[0])
        for each in on_gpu:
            torch.cuda.set_rng_state(each)
        yield


def _run_again(kept: KeptPass, rows: dict[torch.Tensor, torch.Tensor]) -> list[float]:
    """Adds its gradient's elements to `rows`. Returns each example's gradient's norm, at the first
    result that has one."""
    use, pulls = use_of(kept), []
    examples = next(len(each) for _, each in models.tensors_in(use.named) if each.dim())
    firsts: list[object] = []

    def see_pull(gradient: torch.Tensor) -> None:
        pulls.extend(gradient.float().reshape(examples, -1).norm(dim=1).tolist())

    def see_output(_: object, __: object, output: object) -> None:
        is_fit = isinstance(output, torch.Tensor) and output.shape[:1] == (examples,)
        if is_fit and not firsts and output.requires_grad:  # type: ignore[attr-defined]
            firsts.append(output.register_hook(see_pull))  # type: ignore[attr-defined]

    def see_gradient(parameter: torch.Tensor, stand_in: torch.Tensor) -> None:
        if (row := row_of(stand_in.grad)) is not None:
            rows[parameter] = rows.get(parameter, 0) + row.double()
        stand_in.grad = None

    parameters = list(use.module.parameters())
    with same_draws(kept), probing(use.module, use) as forward:
        for each, stand_in in zip(parameters, use.module.parameters(), strict=True):
            if stand_in.requires_grad:
                stand_in.register_post_accumulate_grad_hook(partial(see_gradient, each))
        for each in use.module.modules():
            each.register_forward_hook(see_output)
        outputs = forward(use.args, use.kwargs)
        torch.autograd.backward(
            [outputs[key] for key in use.cotangents], [*use.cotangents.values()]
        )
    return pulls


def _on_this_rank(
    passes: Sequence[KeptPass], track: Track, is_finite: bool, found: Repetition
) -> torch.Tensor | None:
    """Fills in `found`, and returns the gradient's elements if it can."""
    for number, kept in enumerate([] if is_finite else passes):
        if kept.random_states:
            with same_draws(kept):
                law = origin_in_pass(use_of(kept))
            if law is not None:
                found.origin, found.module, found.site = law.hint, law.module, law.site
                found.example, found.micro_batch = law.example, number
                return None
    if not passes or not all(each.is_whole for each in passes):
        found.obstacle = "its passes were too large to keep, or were not seen"
        return None
    rows: dict[torch.Tensor, torch.Tensor] = {}
    pulls = [
        (pull, number, example)
        for number, kept in enumerate(passes)
        for example, pull in enumerate(_run_again(kept, rows))
    ]
    if len(pulls) >= _FEWEST_EXAMPLES:
        *others, (largest, found.micro_batch, found.example) = sorted(pulls)
        found.pull = largest / (math.hypot(*(pull for pull, _, _ in others)) or math.inf)
    return stacked([rows.get(each) for each in track.parameters]).cpu()


def _compare(track: Track, again: torch.Tensor, found: Repetition) -> None:
    assert track.current is not None
    first = track.current.gradient / track.current.clipped_by
    factor = float((first * again).sum() / again.square().sum())
    rest = (first - factor * again).nan_to_num(math.inf).norm(dim=1)
    found.factor, found.residual = factor, float(rest.norm() / first.norm())
    worst = rest if first.isfinite().all() else (~first.isfinite()).sum(1)
    found.tensor = track.names[int(worst.argmax())]


def repeat(passes: Sequence[KeptPass], track: Track, ranks: Ranks, is_finite: bool) -> Repetition:
    """All ranks call this together, and the first gets the answer."""
    found, again = Repetition(), None
    dtypes = [*(e.autocast for e in passes if e.autocast), *(e.dtype for e in track.parameters)]
    found.roundoff = max(map(roundoff, [torch.float32, *dtypes]))
    if any(is_on_mesh(each) or is_flat(each) for each in track.parameters):
        found.obstacle = "the model is sharded"
    else:
        try:
            again = _on_this_rank(passes, track, is_finite, found)
        except Exception as error:  # the user's code may raise anything
            found.obstacle = f"its passes cannot run alone ({cause_of(error)[:200]})"

    sizes = ranks.to_first(None if again is None else len(again))
    if ranks.from_first(None not in sizes and len(set(sizes)) == 1):
        _compare(track, ranks.mean(again), found)
    elif not found.origin:
        found.obstacle = found.obstacle or "another rank could not repeat its passes"
    every = [Repetition(**each) for each in ranks.to_first(vars(found))] or [found]
    rank, telling = max(enumerate(every), key=lambda each: (bool(each[1].origin), each[1].pull))
    return replace(telling, rank=rank if ranks.size > 1 else None)
