"""A watched run over time, with its incidents and its judged steps."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes

from .. import wording
from ..results import Scenario, Watch
from .canvas import (
    BLUE,
    GREY,
    INK,
    VERMILION,
    WIDE,
    Chart,
    add_legend,
    label,
    new_figure,
    whole_ticks,
)

_PANELS = {"loss": "loss", "rate": "rate", "gradient": "gradient's norm", "update": "update's norm"}
_VERDICTS = {"pass": ("o", BLUE), "incomplete": ("s", GREY), "fail": ("X", VERMILION)}
_LARGEST_DRAWN = 1e100
_WIDE_RANGE = 30  # beyond this ratio, an axis is logarithmic
_MOST_NAMED = 6  # incidents


def watch_chart(scenario: Scenario, watch: Watch) -> Chart:
    figure = new_figure(scenario.name, WIDE, 6.4)
    *panels, judged = figure.subplots(5, sharex=True, height_ratios=[3, 2, 2, 2, 0.4])
    for axes, (key, name) in zip(panels, _PANELS.items(), strict=True):
        _draw_values(axes, watch.steps, watch.values[key])
        axes.set_ylabel(name)
        for each in watch.incidents:
            axes.axvline(each.step, color=VERMILION, linewidth=1, linestyle="--", zorder=1)
    _name_incidents(panels[0], watch)
    for verdict, (marker, colour) in _VERDICTS.items():
        if steps := [step for step, each in watch.judged.items() if each == verdict]:
            look = {"color": colour, "label": f"judged step: {verdict}", "clip_on": False}
            judged.plot(steps, [0] * len(steps), marker, **look)
    judged.set(xlabel="step", yticks=[])
    judged.spines["left"].set_visible(False)
    whole_ticks(judged.xaxis)
    figure.align_ylabels()
    add_legend(figure, judged)

    caption = [f"{wording.counted(len(watch.incidents), 'incident')}, as dashed lines."]
    if watch.steps_per_point > 1:
        caption.append(f"Each point is the largest of {watch.steps_per_point:,} steps.")
    if any(each is not None and not _drawable(each) for v in watch.values.values() for each in v):
        caption.append("A cross at the top stands for a value that is not finite.")
    return Chart(figure, scenario.name, " ".join(caption))


def _drawable(value: float) -> bool:
    return abs(value) < _LARGEST_DRAWN


def _draw_values(axes: Axes, steps: Sequence[float], values: Sequence[float | None]) -> None:
    points = [(step, each) for step, each in zip(steps, values, strict=False) if each is not None]
    drawn = [each if _drawable(each) else math.nan for _, each in points]
    axes.plot([step for step, _ in points], drawn, color=BLUE, linewidth=0.9)
    finite = sorted(each for each in drawn if not math.isnan(each))
    if finite and finite[0] >= 0 and finite[-1] > _WIDE_RANGE * finite[len(finite) // 2] > 0:
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    if lost := [step for step, each in points if not _drawable(each)]:
        axes.plot(lost, [0.95] * len(lost), "x", color=INK, transform=axes.get_xaxis_transform())
    axes.grid(axis="y")


def _name_incidents(axes: Axes, watch: Watch) -> None:
    """Each on a line of its own, on the side that has room."""
    middle = (watch.steps[0] + watch.steps[-1]) / 2
    for row, each in enumerate(watch.incidents[:_MOST_NAMED]):
        side = -1 if each.step > middle else 1
        axes.annotate(
            label(f"{each.step:,}: {each.cause}"),
            (each.step, 1),
            xytext=(4 * side, -12 * row),
            xycoords=axes.get_xaxis_transform(),
            textcoords="offset points",
            ha="right" if side < 0 else "left",
            va="top",
            color=VERMILION,
        )
