"""Decides whether a step's loss is a mean that Twinstep can define, and weighs its targets so."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from ..capture.evidence import Backward
from ..capture.formulas.preference import answers_of
from ..support.documents import layout_of

Weighting = Literal["token", "sequence"]


@dataclass(frozen=True)
class Context:
    declared: Weighting | None  # by the user, so that any other mean is a fault
    passes: int  # of this rank's step, with those that no backward followed
    loss_scale: float
    later_factor: float  # by which the script's own code then multiplied the gradient
    was_a_mean: bool  # in an earlier step


@dataclass(frozen=True)
class _Part:
    """A backward pass, as `weight` times a sum over `count` targets, documents or pairs."""

    weight: float
    count: int
    doubt: float


def _parts_by_token(backward: Backward) -> _Part | None:
    if backward.preference is not None:
        doubt = max(float(fit.doubt[fit.chosen].min()) for fit in backward.fits)
        return _Part(backward.preference.weight, backward.preference.pairs, doubt)
    fits = [fit for fit in backward.fits if fit.chosen.any()]
    weights = [fit.common_weight() for fit in fits]
    if not fits:
        return _Part(0, 0, 0)
    doubt = max(fit.common_doubt() for fit in fits)
    known = [each for each in weights if each is not None]
    if len(known) < len(weights) or not _alike(known, doubt):
        return None
    return _Part(known[0], sum(int(fit.chosen.sum()) for fit in fits), doubt)


def _parts_by_sequence(backward: Backward) -> _Part | None:
    shares, doubt = [], 0.0
    for use in backward.uses:
        for mask in answers_of(use) if use.fit is not None else []:
            assert use.fit is not None
            if (weight := use.fit.common_weight(mask)) is None:
                return None
            shares.append(weight * int(mask.sum()))
            doubt = max(doubt, min(float(use.fit.doubt[mask].min()), use.fit.common_doubt(mask)))
    return _Part(shares[0], len(shares), doubt) if shares and _alike(shares, doubt) else None


def weights_of(
    ranks: Sequence[Sequence[Backward]], weighting: Weighting, loss_scale: float, roundoff: float
) -> list[dict[str, float]]:
    """For each backward pass, the weight that its targets or documents had in the step's gradient.
    Empty if they have no common one, or if the loss is no cross-entropy."""
    weights = []
    for backward in (each for rank in ranks for each in rank):
        if backward.kind != "cross-entropy":
            return []
        if not any(fit.chosen.any() for fit in backward.fits):
            continue
        part = (_parts_by_token if weighting == "token" else _parts_by_sequence)(backward)
        if part is None:
            return []
        bias = part.doubt + 4 * roundoff * backward.rounded_weights
        weights.append(
            {"weight": part.weight / (len(ranks) * loss_scale), "count": part.count, "bias": bias}
        )
    return weights


def _alike(values: Sequence[float], doubt: float) -> bool:
    return not values or max(values) - min(values) <= 2 * doubt * max(map(abs, values))


def _miscounts(backward: Backward) -> set[int]:
    """What a loop may divide by when it means the targets."""
    totals = torch.zeros(7, dtype=torch.long)
    for use in backward.uses:
        if use.fit is None:
            continue
        chosen, ids = use.fit.chosen, use.named.get("input_ids")
        targets, rows, tokens = int(chosen.sum()), len(chosen), chosen.numel()
        if torch.is_tensor(ids) and ids.shape == chosen.shape:  # type: ignore[union-attr]
            layout = layout_of(use.named)
            tokens, rows = int(layout.real.sum()), len(layout.spans())
        padded = chosen.numel()
        totals += torch.tensor(
            [targets + rows, targets - rows, tokens, tokens - rows, padded, padded - len(chosen), 0]
        )
    return {
        *totals.tolist(),
        *(int(use.named.get("num_items_in_batch") or 0) for use in backward.uses),
    }


def find_weighting(ranks: Sequence[Sequence[Backward]], context: Context) -> tuple[Weighting, str]:
    """The mean that the loss should be. Or else, in the text, how the loss differs from any."""
    every = [backward for rank in ranks for backward in rank]
    weighting: Weighting = "token"
    parts = [[_parts_by_token(each) for each in rank] for rank in ranks]
    if any(None in rank for rank in parts):
        weighting, parts = (
            "sequence",
            [[_parts_by_sequence(each) for each in rank] for rank in ranks],
        )
    if any(None in rank for rank in parts):
        alike_in_each_pass = all(
            fit.common_weight() is not None for each in every for fit in each.fits
        )
        if context.declared and alike_in_each_pass:
            return context.declared, ""
        return weighting, "is a cross-entropy that weighs its targets unequally"
    if context.declared:
        return context.declared, ""

    counted = [[each for each in rank if each and each.count] for rank in parts]
    flat = [each for rank in counted for each in rank]
    if not flat:
        return weighting, ""
    doubt = max(each.doubt for each in flat) + 2**-18
    for rank, backwards in zip(counted, ranks, strict=True):
        # A mean of the micro-batches' means is the best-known mistake. Other shares may be meant.
        shares = [each.weight * each.count for each in rank]
        rows = [sum(len(fit.targets) for fit in each.fits) for each in backwards]
        by_rows = [share / max(count, 1) for share, count in zip(shares, rows, strict=False)]
        if not any(_alike(each, doubt) for each in ([p.weight for p in rank], shares, by_rows)):
            return weighting, "gives its micro-batches weights that no count explains"

    def near(a: float, b: float) -> bool:
        return math.isclose(a, b, rel_tol=2 * doubt)

    factor = sum(each.weight * each.count for each in flat) / (len(ranks) * context.loss_scale)
    if near(factor, 1) or near(factor * context.later_factor, 1) or context.was_a_mean:
        return weighting, ""
    divisor = context.loss_scale / flat[0].weight
    rows_of_first = sum(len(fit.targets) for fit in every[0].fits)
    sums = (1, len(ranks[0]), rows_of_first, rows_of_first * len(ranks[0]))
    means = (each.count * parts for each in flat for parts in (1, len(ranks[0])))
    if any(near(divisor, each) for each in sums) and not any(near(divisor, each) for each in means):
        return weighting, "is a sum over its targets, and not their mean"
    if (
        len(every) == 1
        and context.passes <= 1
        and not any(near(divisor, each) for each in _miscounts(every[0]))
    ):
        return weighting, f"is {factor:.6g} times the mean that Twinstep would expect"
    return weighting, ""
