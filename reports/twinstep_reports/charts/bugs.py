"""A bug, broken beside fixed: what its loss curve shows, and what the judge sees."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from .. import wording
from ..results import Bug, Comparison, Scenario
from .allowance import worst_by
from .canvas import BLUE, VERMILION, WIDE, Chart, name_rows, new_figure, note_rows
from .losses import ON_TRIAL, TRUSTED, Curve, by_step, draw_by_step
from .ratio_scale import RatioScale


def bug_chart(scenario: Scenario, bug: Bug) -> Chart:
    curves = (
        Curve("fixed", by_step(bug.fixed_losses), {**TRUSTED, "color": BLUE, "alpha": 0.4}),
        Curve("broken", by_step(bug.broken_losses), {**ON_TRIAL, "color": VERMILION}),
    )
    # Fitting a layout is half the time of a figure, and there are dozens of these.
    figure = new_figure(scenario.name, WIDE, 2.6, fitted=False)
    figure.subplots_adjust(left=0.07, right=0.92, bottom=0.17, top=0.76, wspace=0.3)
    left, right = figure.subplots(1, 2)

    draw_by_step(left, [curve for curve in curves if curve.losses])
    if left.lines:
        left.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0)
    if scenario.divergence and scenario.divergence.stage == "crash":
        _say(right, f"The broken trainer crashes in step {scenario.divergence.step}.")
    elif scenario.comparisons:
        _draw_stages(right, scenario.comparisons)
    else:
        _say(right, "The result holds no errors of the broken trainer.")
    return Chart(figure, scenario.name, "The two loss curves, and the broken trainer's errors.")


def _say(axes: Axes, message: str) -> None:
    axes.text(0.5, 0.5, message, ha="center", va="center")
    axes.set_axis_off()


def _draw_stages(axes: Axes, comparisons: Sequence[Comparison]) -> None:
    by_stage = worst_by(comparisons, lambda each: each.step)
    worst = {stage: max(ratios.values()) for stage, ratios in by_stage.items()}
    scale = RatioScale(worst.values())
    for row, ratio in enumerate(worst.values()):
        colour, marker, size = (VERMILION, "X", 9) if ratio > 1 else (BLUE, "o", 5)
        axes.plot(scale.position(ratio), row, marker, color=colour, markersize=size)
    axes.set_title("the broken trainer's worst error in each stage", pad=14)
    axes.grid(axis="y")
    name_rows(axes, list(worst))
    note_rows(axes, [wording.ratio(ratio) for ratio in worst.values()])
    scale.along_x(axes)
