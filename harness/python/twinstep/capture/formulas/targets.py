"""Finds a pass's targets and their weights, from the gradient where the loss met them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...support import models
from ...support.documents import IGNORED, shifted
from ...support.formats import roundoff
from ..evidence import Use
from .cross_entropy import Fit, Form, fit_cross_entropy, losses_of
from .preference import padded_like

_MOST_MICRO_BATCHES = 256
_LEARNT = 1e-6  # a loss below which a target's gradient may underflow to nothing


@dataclass(frozen=True)
class Clues:
    """What the graph shows of the loss's code."""

    factors: Sequence[tuple[float, bool]]
    # These two only where one pass alone meets targets.
    nll_targets: Sequence[Any]
    value: float | None


def fit_of_log_probs(log_probs: Any, gradient: Any, labelled: Any) -> Fit:
    weights = -padded_like(gradient, labelled)
    doubt = torch.full_like(weights, 2 * roundoff(gradient.dtype))
    targets = labelled.masked_fill(weights == 0, IGNORED)
    return Fit(targets, weights, -padded_like(log_probs, labelled), doubt)


def fit_of_fused_loss(use: Use, loss: float, gradient: float, labelled: Any) -> Fit:
    """A kernel that gives no logits stands for the library's loss: a sum, over a count."""
    count = max(int((labelled != IGNORED).sum()), 1)
    divisor = float(use.named.get("num_items_in_batch") or count)
    form = Form(use.named.get("label_smoothing") or 0, use.named.get("lse_square_scale") or 0)
    return _uniform(labelled, gradient / divisor, loss * divisor, roundoff(torch.float32), form)


def fit_of_logits(
    use: Use, logits: Any, gradient: Any, labelled: Any, clues: Clues
) -> tuple[Fit | None, Any]:
    """The cross-entropy that fits, if any; and the targets that any other loss most likely has."""
    shape, active = logits.shape[:-1], (gradient != 0).any(-1).cpu()
    if labelled is not None and labelled.shape != shape:
        labelled = None
    arguments = (each for _, each in models.tensors_in(use.named))
    given = [each.cpu() for each in arguments if each.dtype == torch.long and each.shape == shape]
    next_tokens = shifted(given[0]) if given and len(shape) > 1 else None
    fit = fit_cross_entropy(logits, gradient, [labelled, next_tokens, *given[1:]], clues.factors)

    if fit is not None and labelled is not None and "loss" in use.cotangents:
        return _as_labelled(fit, labelled), labelled
    if fit is not None:
        fit = _with_learnt_targets(fit, logits, clues.nll_targets)
        return fit, fit.targets
    guesses = [
        labelled,
        *(each.reshape(shape) for each in clues.nll_targets if each.numel() == shape.numel()),
        None if next_tokens is None else next_tokens.masked_fill(~active, IGNORED),
    ]
    likely = next((each for each in guesses if each is not None), None)
    if not active.any():  # no target, or none with a weight
        masked = labelled is None or (labelled == IGNORED).all()
        return _uniform(torch.full(shape, IGNORED), 0, 0, 1, Form()) if masked else None, likely
    if likely is None or clues.value is None:
        return None, likely
    return _fit_by_value(logits, likely, clues.value), likely


def _uniform(targets: Any, weight: float, total_loss: float, doubt: float, form: Form) -> Fit:
    chosen = (targets != IGNORED).double()
    losses = chosen * total_loss / max(float(chosen.sum()), 1)
    return Fit(targets, weight * chosen, losses, torch.full_like(chosen, doubt), form)


def _as_labelled(fit: Fit, labelled: Any) -> Fit:
    """The library's own loss is defined by the labels, whatever it really used."""
    weight = fit.common_weight()
    if weight is None or fit.targets.equal(labelled):
        return fit
    doubt = float(fit.doubt[fit.chosen].median())
    return _uniform(labelled, weight, float(fit.losses.sum()), doubt, fit.form)


def _with_learnt_targets(fit: Fit, logits: Any, nll_targets: Sequence[Any]) -> Fit:
    """A target that is predicted with certainty may get no gradient, yet counts in the mean."""
    missing = sum(int((each != IGNORED).sum()) for each in nll_targets) - int(fit.chosen.sum())
    weight = fit.common_weight()
    if missing <= 0 or weight is None:
        return fit
    predicted = logits.argmax(-1).cpu().masked_fill(fit.chosen, IGNORED)
    losses = losses_of(logits, predicted, fit.form).masked_fill(fit.chosen, math.inf).flatten()
    surest = losses.argsort()[:missing]
    if not (losses[surest] < _LEARNT).all():
        return fit
    targets = fit.targets.flatten().index_put((surest,), predicted.flatten()[surest])
    return Fit(
        targets.view_as(predicted), fit.weights, fit.losses, fit.doubt, fit.form
    ).with_weight(weight)


def _fit_by_value(logits: Any, targets: Any, value: float) -> Fit | None:
    """A loss whose value is the mean cross-entropy, over a number of micro-batches, should have
    that gradient too."""
    if ((targets != IGNORED) & ((targets < 0) | (targets >= logits.shape[-1]))).any():
        return None
    total, count = float(losses_of(logits, targets, Form()).sum()), int((targets != IGNORED).sum())
    parts = total / count / value if count and value else 0
    whole = 0.5 < parts < _MOST_MICRO_BATCHES and math.isclose(parts, round(parts), rel_tol=2**-22)
    if not whole:
        return None
    return _uniform(targets, 1 / (round(parts) * count), total, roundoff(torch.float32), Form())
