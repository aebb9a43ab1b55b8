"""Measures a pass's modules against a plain model's.

The plain model first runs at the subject's precision. Where the two run the same kernels they agree
to the bit, and that is all the evidence that is needed. Only for the results that differ are the
noise and the truth found, by further runs. Where several are far off, two free runs follow.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, cast

import torch

from ...capture.modules.choices import regret
from ...capture.modules.taps import Call, Taps, kept
from ...support.formats import nudged, roundoff
from ...trace.measures import Measure
from .forced import ForcedRun, Point, See
from .free import FreeRun

_NUDGED_RUNS = 2
_MOST_ATTEMPTS = 4
_FAR_OFF = 8  # times the noise. The judge asks for twice an allowance, which is more.

#: Calls its argument with the plain module and a function that calls that, in fp64 if `wide`.
Lend = Callable[[bool, Callable[[torch.nn.Module, Callable[[], object]], None]], None]


def is_far_off(measure: Measure) -> bool:
    return measure.error > _FAR_OFF * measure.noise + measure.roundoff * measure.size


def _lacks(found: torch.Tensor, own: torch.Tensor) -> bool:
    return not own.isfinite().all() and bool(found.isfinite().all())


@dataclass
class _Doubt:
    measure: Measure
    samples: list[torch.Tensor] = field(default_factory=list)


class _Comparison:
    def __init__(self, taps: Taps, working: torch.dtype) -> None:
        self._taps, self._working = taps, working
        #: The twin's layers give NaN, in place of which it takes the subject's results.
        self.is_partial = any(not each.judged for each in taps.root.walk())
        self.measures: list[Measure] = []
        self.doubts: dict[Point, _Doubt] = {}
        self.far_off: dict[Point, _Doubt] = {}

    def see_first(self, point: Point, found: Any, own: torch.Tensor) -> None:
        measure = Measure(
            point.call.path,
            point.direction,
            point.quantity,
            "choice" if point.quantity == "choice" else "plain_code",
            point.parameter,
            # The outermost module holds the loss, which may rightly be another than the library's.
            decides=bool(point.call.path)
            or self.is_partial
            or (point.quantity == "output" and own.dim() > 0),
            roundoff=roundoff(self._working),
        )
        self.measures.append(measure)
        is_lacking = own.isnan().any() if measure.method == "choice" else _lacks(found, own)
        if self.is_partial and is_lacking:
            raise RuntimeError(
                f"{point.call.path or 'the model'} leaves out a layer that its twin calls"
            )
        if measure.method == "choice":
            agrees = not self._regret(found, own).any()
        elif torch.equal(found, own.cpu()):
            agrees, measure.size = (
                True,
                float(
                    found.nan_to_num(0, 0, 0).norm(
                        dtype=torch.promote_types(found.dtype, torch.float32)
                    )
                ),
            )
        else:
            measure.set_distances(found, own, (), self._taps.tokens)
            errors, _, sizes = (
                measure.tokens[:3]
                if measure.tokens is not None
                else torch.tensor([measure.error, 0, measure.size])
            )
            agrees = bool((errors <= measure.roundoff / 2 * sizes).all())
        if not agrees or point.call.gauged:
            self.doubts[point] = _Doubt(measure, [kept(own)])

    def see_noise(self, point: Point, _: object, own: torch.Tensor) -> None:
        if point in self.doubts:
            self.doubts[point].samples.append(kept(own))

    def see_truth(self, point: Point, found: Any, own: torch.Tensor) -> None:
        if (doubt := self.doubts.pop(point, None)) is None:
            return
        measure, tokens = doubt.measure, self._taps.tokens
        if measure.method != "choice":
            measure.set_distances(found, own, doubt.samples, tokens)
            if is_far_off(measure):
                self.far_off[point] = _Doubt(measure)
            return None
        own = own.cpu()
        noise = torch.stack(
            [(each - own).nan_to_num(0, 0, 0).norm(dim=-1) for each in doubt.samples]
        ).amax(0)
        rows = [
            self._regret(found, own),
            noise,
            own.gather(-1, found[1].cpu()).nan_to_num(0, 0, 0).norm(dim=-1),
        ]
        by_token = tokens is not None and tokens.rows(noise[..., None]) is not None
        rows = [
            cast(torch.Tensor, tokens.rows(each[..., None])).norm(dim=1)
            if tokens and by_token
            else each.flatten()
            for each in rows
        ]
        return measure.set_rows(
            rows[0], rows[1], rows[2], tokens.places if tokens and by_token else None
        )

    def see_free_noise(self, point: Point, _: torch.Tensor, own: torch.Tensor) -> None:
        if point in self.far_off:
            self.far_off[point].samples.append(kept(own))

    def see_free_truth(self, point: Point, found: torch.Tensor, own: torch.Tensor) -> None:
        if (doubt := self.far_off.get(point)) is not None and doubt.samples:
            measure, free = doubt.measure, replace(doubt.measure)
            free.set_distances(found, own, doubt.samples, self._taps.tokens)
            measure.free_error, measure.free_noise = free.error, free.noise
            measure.free_size = free.size

    @staticmethod
    def _regret(found: tuple[torch.Tensor, torch.Tensor], scores: torch.Tensor) -> torch.Tensor:
        theirs, best = found
        return regret(scores, scores.gather(-1, best.to(scores.device)), theirs).cpu()


def _rows_of(taps: Taps, tensor: torch.Tensor) -> torch.Tensor:
    assert taps.tokens is not None
    return tensor.reshape(len(taps.tokens.real), -1)


def _with_every_other_row(taps: Taps, tensor: torch.Tensor) -> torch.Tensor:
    rows = _rows_of(taps, tensor).clone()
    rows[1::2] = math.nan
    return rows.view_as(tensor)


def _require_by_row(taps: Taps, point: Point, found: torch.Tensor, own: torch.Tensor) -> None:
    if (
        point.quantity != "choice"
        and (_rows_of(taps, own).isnan() & _rows_of(taps, found).isfinite())[::2].any()
    ):
        raise RuntimeError(f"{point.call.path or 'the model'} mixes tokens, and takes no mask")


def measure_modules(lend: Lend, taps: Taps, working: torch.dtype) -> list[Measure]:
    """In the order in which the subject ran them."""
    unmatched: set[Call] = {each for each in taps.root.walk() if each.blurred}

    wanted: set[Call] | None = None

    def run(
        wide: bool, see: See, given: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
    ) -> None:
        lend(
            wide,
            lambda module, forward: ForcedRun(module, taps, unmatched, see, given, wanted).run(
                forward
            ),
        )

    for _ in range(_MOST_ATTEMPTS):
        comparison, known = _Comparison(taps, working), len(unmatched)
        run(False, comparison.see_first)
        if len(unmatched) == known:
            break
    else:
        raise RuntimeError("its modules do not line up with the plain model's")
    if comparison.doubts:
        wanted = {each.call for each in comparison.doubts}
        if taps.by_row:
            run(False, partial(_require_by_row, taps), partial(_with_every_other_row, taps))
        seeds = count()
        for _ in range(_NUDGED_RUNS):
            run(False, comparison.see_noise, lambda each: nudged(each, working, next(seeds)))
        run(True, comparison.see_truth)
    if len(comparison.far_off) > 1 and not comparison.is_partial:

        def run_freely(see: See, module: torch.nn.Module, forward: Callable[[], object]) -> None:
            FreeRun(module, taps, set(unmatched), see, lambda tensor: tensor, None).run(forward)

        with suppress(Exception):  # the user's code may raise anything; nothing is then excused
            lend(False, partial(run_freely, comparison.see_free_noise))
            lend(True, partial(run_freely, comparison.see_free_truth))
    unmeasured = {id(each.measure) for each in comparison.doubts.values()}
    measures = [each for each in comparison.measures if id(each) not in unmeasured]
    forward = [each for each in measures if each.direction == "forward"]
    return forward + in_backward_order(measures, taps)


def in_backward_order(measures: Sequence[Measure], taps: Taps) -> list[Measure]:
    """Later modules first, and a module after all within it."""
    order = {each.path: number for number, each in enumerate(_backward_walk(taps.root))}
    backward = (each for each in measures if each.direction == "backward")
    return sorted(backward, key=lambda each: order.get(each.module or "", 0))


def _backward_walk(call: Call) -> list[Call]:
    return [*(one for each in reversed(call.children) for one in _backward_walk(each)), call]
