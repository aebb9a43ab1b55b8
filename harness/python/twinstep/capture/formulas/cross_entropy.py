"""Tells from the gradient at the logits whether a loss is a cross-entropy, however it is written.

With p = softmax(x), lse = logsumexp(x), target y and weight w, one position's gradient is

    c = w * (p * (1 + 2 z lse) - (1 - smoothing) * onehot(y) - smoothing / classes)
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...support.documents import IGNORED
from ...support.formats import roundoff

_CHUNK = 1 << 22  # elements
_SAMPLED_ROWS = 256
_ENOUGH_TO_ESTIMATE = 8  # rows, and classes
_MOST_AVERAGED = 16  # targets
_SOFTMAX_BIAS = 2**-15  # of a probability in fp32, whose logit may be some tens


@dataclass(frozen=True)
class Form:
    smoothing: float = 0
    z_loss: float = 0

    def losses(self, logits: Any, targets: Any) -> Any:
        """Of logits [n, classes], in their dtype."""
        losses = torch.nn.functional.cross_entropy(
            logits, targets, reduction="none", label_smoothing=self.smoothing
        )
        return losses + self.z_loss * logits.logsumexp(-1).square() if self.z_loss else losses


@dataclass(frozen=True)
class Fit:
    """Each tensor has the logits' shape without the classes, and is on the CPU."""

    targets: Any
    weights: Any
    losses: Any  # from the subject's own logits
    doubt: Any  # relative, of each weight
    form: Form = Form()
    #: Where the gradient was only rounded once, elementwise: the far smaller doubt of each weight,
    #: which is independent of the others'.
    fine_doubt: Any = None

    @property
    def chosen(self) -> Any:
        return self.targets != IGNORED

    def common_weight(self, among: Any = None) -> float | None:
        """The one weight that those targets have, as far as rounding lets it be known."""
        among = self.chosen if among is None else among
        weights, doubt = self.weights[among], self.doubt[among]
        if len(weights) == 0:
            return None
        weight = float((weights / doubt**2).sum() / (1 / doubt**2).sum())
        return weight if ((weights - weight).abs() <= 2 * doubt * abs(weight)).all() else None

    def common_doubt(self, among: Any = None) -> float:
        """Relative, of `common_weight`."""
        among = self.chosen if among is None else among
        rough = float(self.doubt[among].median())
        if self.fine_doubt is None:
            return rough
        trust = self.doubt[among] ** -2
        fine = self.fine_doubt[among] * trust / trust.sum()
        # Targets with the same context are rounded alike.
        return min(
            rough,
            max(float(fine.norm()), float(fine.sum()) / math.sqrt(_MOST_AVERAGED)) + _SOFTMAX_BIAS,
        )

    def total_weight(self) -> float:
        common = self.common_weight()
        return float(self.weights.sum()) if common is None else common * int(self.chosen.sum())

    def with_weight(self, weight: float) -> "Fit":
        return replace(self, weights=weight * self.chosen.double())


def _chunks(rows: Any, classes: int) -> Iterator[Any]:
    return iter(rows.split(max(1, _CHUNK // classes)))


def losses_of(logits: Any, targets: Any, form: Form) -> Any:
    """In fp64, and zero where there is no target."""
    flat, wanted = logits.reshape(-1, logits.shape[-1]), targets.flatten()
    losses = torch.zeros(len(wanted), dtype=torch.float64)
    for rows in _chunks((wanted != IGNORED).nonzero().flatten(), flat.shape[-1]):
        losses[rows] = form.losses(flat[rows].cpu().double(), wanted[rows])
    return losses.view(targets.shape)


def fit_cross_entropy(
    logits: Any,
    gradient: Any,
    likely_targets: Iterable[Any],
    factors: Sequence[tuple[float, bool]] = (),
) -> Fit | None:
    """Tries the likely targets, and then those that the gradient points to. None if none fits.

    `factors` are the numbers that the loss multiplies by, each with whether that is of a square.
    """
    if logits.shape[-1] < 2:
        return None
    shape = logits.shape[:-1]
    x, c = (each.reshape(-1, logits.shape[-1]) for each in (logits, gradient))
    active = (c != 0).any(-1).cpu()
    if not active.any() or not c.isfinite().all():
        return None
    likely = [each.flatten() for each in likely_targets if each is not None and each.shape == shape]
    for targets in (*likely, c.argmin(-1).cpu(), c.abs().argmax(-1).cpu()):
        if ((targets < 0) | (targets >= x.shape[-1]))[active].any():
            continue
        rows = active.nonzero().flatten()
        sample = rows[:: math.ceil(len(rows) / max(8, min(_SAMPLED_ROWS, _CHUNK // x.shape[-1])))]
        estimate = _estimate_form(
            x[sample].cpu().double(), c[sample].cpu().double(), targets[sample], c.dtype
        )
        # The numbers in the loss's own code are exact, and an estimate is rough. In 16 bits the
        # plain form fits a small smoothing too, so there an estimate from enough numbers is first.
        written = [each for each in _written_forms(factors, x.shape[-1]) if each != Form()]
        telling = c.dtype.itemsize == 2 and min(len(sample), x.shape[-1]) >= _ENOUGH_TO_ESTIMATE
        estimates = [estimate, Form(estimate.smoothing)]
        for form in dict.fromkeys([*written, *estimates * telling, Form(), *estimates]):
            if (found := _fit_weights(x, c, targets, rows, form)) is not None:
                targets = targets.masked_fill(~active, IGNORED).view(shape)
                weights, doubt, fine = (each.view(shape) for each in found)
                return Fit(targets, weights, losses_of(logits, targets, form), doubt, form, fine)
    return None


def _written_forms(factors: Sequence[tuple[float, bool]], classes: int) -> Iterator[Form]:
    numbers = [number for number, _ in factors]

    def occurs(wanted: float) -> bool:
        return any(math.isclose(each, wanted, rel_tol=1e-5) for each in numbers)

    shares = [float(f"{1 - each:.6g}") for each in numbers if 0.5 <= each < 1]
    smoothings = [each for each in shares if occurs(each) or occurs(each / classes)]
    z_losses = [number for number, of_a_square in factors if of_a_square and number > 0]
    for smoothing in [*smoothings, 0]:
        for z_loss in [*z_losses, 0]:
            yield Form(smoothing, z_loss)


def _as_setting(estimates: Any, least: float) -> float:
    """The roundest number that the rows' estimates allow; 0 unless they clearly show another."""
    estimates = estimates[estimates.isfinite()]
    if len(estimates) == 0:
        return 0
    value = float(estimates.median())
    spread = 1.5 * float((estimates - value).abs().median())
    error = 6 * spread / math.sqrt(len(estimates)) + least / 2
    if value < max(error, least):
        return 0
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 7))
    return next((each for each in rounded if abs(each - value) <= error), value)


def _estimate_form(x: Any, c: Any, targets: Any, dtype: Any) -> Form:
    if x.shape[-1] < 3:  # too few numbers in a row
        return Form()
    # Away from the target, c = slope * p - offset, with offset = w * smoothing / classes.
    p, classes = x.softmax(-1), x.shape[-1]
    trust = (p + 1 / classes).pow(-2).scatter(1, targets[:, None], 0)

    def mean(values: Any) -> Any:
        return (trust * values).sum(1, keepdim=True) / trust.sum(1, keepdim=True)

    slope = mean((p - mean(p)) * c) / mean((p - mean(p)).square())
    offset = slope * mean(p) - mean(c)
    at_target = (slope * p - c).gather(1, targets[:, None])
    weight = (at_target + offset * (classes - 1)).flatten()
    smoothing = _as_setting(offset.flatten() * classes / weight, least=roundoff(dtype) * 2)
    # Without z-loss the gradient sums to zero over the classes.
    lse = x.logsumexp(-1)
    least = roundoff(dtype) / (2 * float(lse.abs().median()) + 1e-30)
    return Form(
        smoothing if smoothing < 1 else 0, _as_setting(c.sum(-1) / (2 * weight * lse), least)
    )


def _fit_weights(
    x: Any, c: Any, targets: Any, rows: Any, form: Form
) -> tuple[Any, Any, Any] | None:
    """Each row's weight and its two doubts, if the form leaves only rounding unexplained."""
    classes, unit = x.shape[-1], roundoff(c.dtype)
    weights = torch.zeros(len(x), dtype=torch.float64)
    doubt, fine = torch.ones_like(weights), torch.ones_like(weights)
    least = torch.finfo(c.dtype).smallest_normal
    for some in _chunks(rows, classes):
        logits, found = x[some].cpu().double(), c[some].cpu().double()
        log_p = logits.log_softmax(-1).clamp_min(-700)
        p, hot = log_p.exp(), torch.zeros_like(logits).scatter_(1, targets[some, None], 1)
        lse = logits.logsumexp(-1, keepdim=True)
        expected = (
            p * (1 + 2 * form.z_loss * lse) - (1 - form.smoothing) * hot - form.smoothing / classes
        )
        # How large each element's rounding error is, in units of the weight. An error of log p is
        # a relative one of p.
        rough = found.norm(dim=1, keepdim=True) / expected.norm(dim=1, keepdim=True)
        scale = p * (1 - log_p) + hot + form.smoothing / classes + least / rough + 1e-30
        expected, found = expected / scale, found / scale
        weight = (found * expected).sum(1) / expected.square().sum(1)
        residual = found / weight[:, None] - expected
        error = residual.square().mean(1).sqrt()
        # Subtracting a large logsumexp in fp32 adds its own rounding.
        tolerance = 2 * unit + 2**-23 * lse.abs().flatten()
        at_target = residual.gather(1, targets[some, None]).abs().flatten()
        sharpness = expected.square().mean(1).sqrt()
        own_doubt = (4 * error + tolerance / 8) / sharpness + 2**-20
        if not ((error <= tolerance) & (at_target <= 2 * tolerance + own_doubt)).all():
            return None
        weights[some], doubt[some] = weight, own_doubt
        # Roundings average out over the classes, unless all are alike or some flush to zero.
        squares = expected.square()
        reach = unit * (expected.abs() + least / rough.abs() / scale) + 2**-22
        flushed = (squares * (found == 0)).sum(1)
        averaged = (4 * (squares * reach**2 / 3).sum(1).sqrt() + 4 * flushed) / squares.sum(1)
        fine[some] = averaged.where(logits.clamp_min(-1e4).std(1) > 8 * unit, 4 * own_doubt)
    return weights, doubt, fine
