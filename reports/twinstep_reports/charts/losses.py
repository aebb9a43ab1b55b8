"""The two trainers' loss curves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from .. import wording
from ..results import Losses, Scenario
from .canvas import (
    BLUE,
    ORANGE,
    WIDE,
    Chart,
    add_legend,
    new_figure,
    whole_ticks,
)

_MOST_MARKERS = 40
_LARGEST_DRAWN = 1e100
_LEAST_SPAN = 0.01  # of the loss

# The two curves mostly coincide, so the one on trial is a thin dash on a broad band.
TRUSTED: Mapping[str, Any] = {"linewidth": 4, "alpha": 0.55, "marker": "o", "markersize": 8}
ON_TRIAL: Mapping[str, Any] = {"linewidth": 1.3, "linestyle": "--", "marker": "s", "markersize": 4}


@dataclass(frozen=True)
class Curve:
    name: str
    losses: Mapping[int, float]  # by step
    look: Mapping[str, Any]


def curves_of(scenario: Scenario) -> list[Curve]:
    """The reference's if there is one, and then the subject's."""
    own = {step.number: step.loss for step in scenario.steps if step.loss is not None}
    name, reference = "reference", by_step(scenario.reference_losses)
    for trainer in scenario.trainers:
        if trainer.kind == "reference":
            reference = by_step(trainer.losses)
        elif trainer.kind == "ladder":  # whose last is the scenario itself
            own = by_step(trainer.losses)
    if not reference:
        # The reference did not train freely, but the judge found each step's true loss.
        name = "reference, from the same weights"
        reference = {
            each.step: each.size
            for each in scenario.comparisons
            if each.stage == "loss" and each.size
        }
    subject = "traced trainer" if scenario.kind == "check" else "optimized"
    curves = (
        Curve(name, reference, {**TRUSTED, "color": ORANGE}),
        Curve(subject, own, {**ON_TRIAL, "color": BLUE}),
    )
    return [curve for curve in curves if curve.losses]


def losses_chart(scenario: Scenario) -> Chart:
    curves = curves_of(scenario)
    flops = {step.number: step.needed_flops for step in scenario.steps if step.needed_flops}
    figure = new_figure(scenario.name, WIDE, 2.7)
    panels = figure.subplots(1, 2 if flops else 1, sharey=True, squeeze=False)[0]
    draw_by_step(panels[0], curves)
    if flops:
        _draw_curves(panels[1], curves, flops)
        panels[1].set_xlabel("cumulative needed FLOPs")
        if 1 in flops:  # `train` keeps only its last steps
            panels[1].set_xlim(0, 1.05 * max(flops.values()))
        panels[1].xaxis.set_major_formatter(EngFormatter())
        panels[1].locator_params(axis="x", nbins=5)
    add_legend(figure, panels[0])

    caption = [_largest_gap(*curves) if len(curves) == 2 else "The result holds one curve only."]
    if scenario.divergence and scenario.divergence.stage != "loss":
        caption.append(f"The run fails at the stage {scenario.divergence.stage}, not by its loss.")
    if not flops:
        caption.append("The result has no FLOPs by step.")
    return Chart(figure, scenario.name, " ".join(caption).strip())


def by_step(losses: Losses) -> dict[int, float]:
    return {step: loss for step, loss in enumerate(losses, start=1) if loss is not None}


def _drawable(loss: float) -> bool:
    return abs(loss) < _LARGEST_DRAWN


def _largest_gap(reference: Curve, own: Curve) -> str:
    pairs = [
        (true, own.losses[step]) for step, true in reference.losses.items() if step in own.losses
    ]
    if not all(_drawable(true) and _drawable(loss) for true, loss in pairs):
        return "A loss is not finite."
    gaps = [abs(loss / true - 1) for true, loss in pairs if true]
    return f"The curves differ by at most {wording.percent(max(gaps))}." if gaps else ""


def draw_by_step(axes: Axes, curves: Sequence[Curve]) -> None:
    steps = {step: step for curve in curves for step in curve.losses}
    _draw_curves(axes, curves, steps)
    axes.set(xlabel="step", ylabel="loss")
    if not any(_drawable(loss) for curve in curves for loss in curve.losses.values()):
        axes.set_yticks([])
    # With a single step, the axis would blow a rounding error up to its whole height.
    low, high = axes.get_ylim()
    if (lacking := _LEAST_SPAN * abs(high) - (high - low)) > 0:
        axes.set_ylim(low - lacking / 2, high + lacking / 2)
    whole_ticks(axes.xaxis)


def _draw_curves(axes: Axes, curves: Sequence[Curve], x_of_step: Mapping[int, int]) -> None:
    for curve in curves:
        points = [
            (float(x_of_step[step]), loss)
            for step, loss in curve.losses.items()
            if step in x_of_step
        ]
        axes.plot(
            [x for x, _ in points],
            [loss if _drawable(loss) else math.nan for _, loss in points],
            label=curve.name,
            markeredgewidth=0,
            **{**curve.look, **({"marker": ""} if len(points) > _MOST_MARKERS else {})},
        )
        if lost := [x for x, loss in points if not _drawable(loss)]:
            look: dict[str, Any] = {
                "color": curve.look["color"],
                "label": f"{curve.name}: not finite",
            }
            axes.plot(lost, [0.95] * len(lost), "x", transform=axes.get_xaxis_transform(), **look)
    axes.margins(y=0.15)
    axes.grid(axis="y")
