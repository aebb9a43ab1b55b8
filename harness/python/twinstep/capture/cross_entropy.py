"""Cross-entropy with label smoothing and z-loss, held against a loss's value and its gradient."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ..support.documents import IGNORED
from ..support.formats import roundoff
from ..trace.measures import Measure

_CHUNK = 1 << 22  # elements


@dataclass(frozen=True)
class Form:
    smoothing: float = 0
    z_loss: float = 0

    def losses(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Of logits [n, classes], in their dtype."""
        losses = torch.nn.functional.cross_entropy(
            logits, targets, reduction="none", label_smoothing=self.smoothing
        )
        return losses + self.z_loss * logits.logsumexp(-1).square() if self.z_loss else losses


@dataclass(frozen=True)
class Known:
    """A pass's loss is the sum of `weights` times `losses`. Each tensor has the logits' shape
    without the classes, and is on the CPU."""

    targets: torch.Tensor
    weights: torch.Tensor
    losses: torch.Tensor  # from the subject's own logits
    form: Form = Form()
    #: The gradient that arrived, against the formula's. None if that was not seen.
    misfit: Measure | None = None

    @property
    def chosen(self) -> torch.Tensor:
        return self.targets != IGNORED


@dataclass(frozen=True)
class Reading:
    """By position, with g the gradient that arrived and d the derivative of the formula."""

    targets: torch.Tensor
    form: Form
    losses: torch.Tensor
    gg: torch.Tensor
    gd: torch.Tensor
    dd: torch.Tensor
    slack: torch.Tensor  # the squared rounding of d
    underflow: float  # the same of g as a whole, absolutely

    def explains(self, weights: torch.Tensor) -> bool:
        """Whether g = weights * d, but for rounding."""
        error, slack = self._distances(weights)
        return error <= slack

    def _distances(self, weights: torch.Tensor) -> tuple[float, float]:
        """Squared: that of g from weights * d, and the rounding."""
        residual = self.gg - 2 * weights * self.gd + weights.square() * self.dd
        return float(residual.sum()), float((weights.square() * self.slack).sum()) + self.underflow

    def weight_of(self, among: torch.Tensor) -> float:
        return float((self.gd[among].sum() / self.dd[among].sum()).nan_to_num())

    def known(self, weights: torch.Tensor) -> Known:
        product, squares = (
            float((each).sum()) for each in (weights * self.gd, weights.square() * self.dd)
        )
        error, slack = self._distances(weights)
        misfit = Measure(
            None,
            "backward",
            "gradient of the loss",
            error=math.sqrt(max(error, 0)),
            noise=math.sqrt(slack) / 4,  # so that what is explained is allowed
            size=math.sqrt(squares),
            scale_error=product / squares - 1 if squares else 0,
        )
        return Known(self.targets, weights, self.losses, self.form, misfit)


def losses_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """In fp64, and zero where there is no target."""
    flat, wanted = logits.reshape(-1, logits.shape[-1]), targets.flatten()
    losses = torch.zeros(len(wanted), dtype=torch.float64)
    for rows in (wanted != IGNORED).nonzero().flatten().split(max(1, _CHUNK // flat.shape[-1])):
        losses[rows] = Form().losses(flat[rows].cpu().double(), wanted[rows])
    return losses.view(targets.shape)


def read_logits(
    logits: torch.Tensor, gradient: torch.Tensor, targets: torch.Tensor, form: Form, unit: float
) -> Reading:
    """`unit` is the roundoff of the softmax."""
    x, g = (each.reshape(-1, logits.shape[-1]) for each in (logits, gradient))
    wanted = targets.flatten()
    sums = torch.zeros(5, len(wanted), dtype=torch.float64)
    sums[1] = torch.linalg.vector_norm(g, dim=1, dtype=torch.float64).square().cpu()
    for rows in (wanted != IGNORED).nonzero().flatten().split(max(1, _CHUNK // x.shape[-1])):
        with torch.enable_grad():
            wide = x[rows].cpu().double().clamp_min(-1e4).requires_grad_()
            losses = form.losses(wide, wanted[rows])
            (d,) = torch.autograd.grad(losses.sum(), wide)
        # An error of log p is a relative one of p, and the target's 1 - p is a difference.
        log_p = wide.detach().log_softmax(-1)
        spread = (log_p.exp() * (1 - log_p + wide.detach().abs() / 8)).norm(dim=1) + 1
        slack = 2 * unit * spread + 4 * roundoff(g.dtype) * d.norm(dim=1)
        columns = losses.detach(), (g[rows].cpu() * d).sum(1), d.square().sum(1), slack.square()
        sums[[[0], [2], [3], [4]], rows] = torch.stack(columns)
    least = torch.finfo(g.dtype).smallest_normal * roundoff(g.dtype)
    losses, gg, gd, dd, slack = sums.view(5, *targets.shape)
    return Reading(targets, form, losses, gg, gd, dd, slack, least**2 * g.numel())


def read_log_probs(
    log_probs: torch.Tensor, gradient: torch.Tensor, targets: torch.Tensor
) -> Reading:
    """Of a model that gives its targets' log-probabilities, so that d = -1."""
    g, ones = padded_like(gradient, targets), (targets != IGNORED).double()
    slack = ones * (4 * roundoff(gradient.dtype)) ** 2
    losses = -padded_like(log_probs, targets) * ones
    return Reading(targets, Form(), losses, g.square() * ones, -g * ones, ones, slack, 0)


def padded_like(values: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(values.cpu().double(), (0, targets.shape[-1] - values.shape[-1]))


def written_forms(factors: Sequence[tuple[float, bool]], classes: int) -> Iterator[Form]:
    """Those that the loss's operators allow. `factors` are the numbers that it multiplies by, each
    with whether that is of a square."""
    numbers = [abs(number) for number, _ in factors]

    def occurs(wanted: float) -> bool:
        return any(math.isclose(each, wanted, rel_tol=1e-5) for each in numbers)

    shares = [float(f"{1 - each:.6g}") for each in numbers if 0.5 <= each < 1]
    smoothings = [each for each in shares if occurs(each) or occurs(each / classes)]
    z_losses = [number for number, of_a_square in factors if of_a_square and number > 0]
    for smoothing in dict.fromkeys([*smoothings, 0]):
        for z_loss in dict.fromkeys([*z_losses, 0]):
            yield Form(smoothing, z_loss)
