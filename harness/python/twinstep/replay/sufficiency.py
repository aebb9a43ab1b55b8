"""Says when another sample of the noise could not change a verdict. It could only widen an
allowance, so none is needed once the subject is well within those that the judge will derive."""

from collections.abc import Sequence
from typing import Any

from ..trace.writer import PlainRun

_WELL_WITHIN = 3  # times the noise; the judge allows 4, and a floor


def is_within_noise(found: PlainRun, runs: Sequence[PlainRun], roundoff: float) -> bool:
    """`runs` are the truth, and then the samples so far."""
    truth, *samples = runs

    def distance(a: Any, b: Any) -> float:
        return float((a.cpu().double() - b).norm())

    def excess(run: PlainRun) -> float:
        """Along the truth, times its norm."""
        pairs = ((run.gradient[name].cpu().double(), each) for name, each in truth.gradient.items())
        return abs(sum(float(((own - true) * true).sum()) for own, true in pairs))

    for name, true in truth.gradient.items():
        noise = max(distance(each.gradient[name], true) for each in samples)
        if not distance(found.gradient[name], true) <= _WELL_WITHIN * noise:
            return False
    loss = float(truth.loss_terms.sum())
    noise = max(distance(each.loss_terms, truth.loss_terms) for each in samples)
    if (
        not abs(float(found.loss_terms.sum()) - loss)
        <= _WELL_WITHIN * noise + roundoff * abs(loss) / 2
    ):
        return False
    squares = sum(float(each.square().sum()) for each in truth.gradient.values())
    return excess(found) <= _WELL_WITHIN * max(map(excess, samples)) + 2 * roundoff * squares
