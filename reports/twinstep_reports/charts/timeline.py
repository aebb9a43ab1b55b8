"""One series' history: a panel for each measure, with a mark wherever it changed."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes

from ..history import Series, needed_flops, state_bytes
from ..likeness import describe_machine
from ..results import Scenario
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
    unit_ticks,
)

_MOST_TICKS = 16
_VERDICT_LOOKS = {
    "pass": (BLUE, "o"),
    "fail": (VERMILION, "X"),
    "error": (INK, "^"),
    "skipped": (GREY, "s"),
}


def history_chart(series: Series) -> Chart:
    runs = series.runs
    has_speedups = any(run.speed.speedup for run in runs)
    rates = [None if has_speedups else _rate_of(run) for run in runs]
    unit = "tokens/s" if any(run.speed.tokens_per_second for run in runs) else "steps/s"
    ratios = [run.gate.time_ratio if run.gate and run.gate.scripts else None for run in runs]
    amounts: dict[str, tuple[str, str, Sequence[float | None]]] = {
        "rate": (unit, "", rates),
        "gate": ("time, head\nover base", "", [each.value if each else None for each in ratios]),
        "needed FLOPs": ("needed\nFLOPs", "", [needed_flops(run) for run in runs]),
        "memory": ("state\nper rank", "B", [state_bytes(run) for run in runs]),
    }
    heights = {"verdict": 0.35} | ({"speed": 1.4} if has_speedups else {})
    heights |= {what: 0.75 for what, (_, _, values) in amounts.items() if any(values)}

    figure = new_figure(series.name, WIDE, 1.5 + sum(heights.values()))
    grid = figure.subplots(
        len(heights), sharex=True, squeeze=False, height_ratios=list(heights.values())
    )
    panels = dict(zip(heights, grid[:, 0], strict=True))
    _draw_verdicts(panels["verdict"], runs)
    if has_speedups:
        _draw_speedups(panels["speed"], runs)
    for what, (name, unit, values) in amounts.items():
        if what in panels:
            _draw_amounts(panels[what], name, unit, values)
    for change in series.changes:
        panels[change.what].axvline(change.index - 0.5, color=VERMILION, linestyle="--")
    if series.changes:
        panels["verdict"].plot([], [], "--", color=VERMILION, label="changed here")
    _name_commits(grid[-1, 0], series)
    add_legend(figure, panels["verdict"])
    figure.align_ylabels()

    typical = series.typical
    setup = f" ({typical.setup})" if typical.setup else ""
    machine = describe_machine(typical.origin)
    caption = f"{len(runs):,} results of twinstep {typical.kind}{setup}, on {machine}."
    return Chart(figure, series.name, caption)


def _rate_of(run: Scenario) -> float | None:
    return run.speed.rate.value if run.speed.rate else run.speed.tokens_per_second


def _draw_verdicts(axes: Axes, runs: Sequence[Scenario]) -> None:
    for verdict, (colour, marker) in _VERDICT_LOOKS.items():
        if places := [index for index, run in enumerate(runs) if run.verdict == verdict]:
            axes.plot(places, [0] * len(places), marker, color=colour, markersize=8, label=verdict)
    axes.set_yticks([0], ["verdict"])
    axes.tick_params(length=0)
    axes.spines[["left", "bottom"]].set_visible(False)


def _draw_speedups(axes: Axes, runs: Sequence[Scenario]) -> None:
    timed = {index: run.speed.speedup for index, run in enumerate(runs) if run.speed.speedup}
    axes.plot(list(timed), [each.value for each in timed.values()], "o", color=BLUE)
    bounded = {index: each for index, each in timed.items() if each.bounded}
    lows, highs = [each.low for each in bounded.values()], [each.high for each in bounded.values()]
    axes.vlines(list(bounded), lows, highs, color=BLUE)
    # Two rounds of a benchmark can give an interval that would flatten all the others.
    highest = max(each.value for each in timed.values())
    axes.set_ylim(0, 1.1 * min(max([highest, *highs]), 2 * highest))
    axes.set_ylabel("speed-up\n[95%]")
    axes.grid(axis="y")
    unit_ticks(axes.yaxis, "")


def _draw_amounts(axes: Axes, name: str, unit: str, values: Sequence[float | None]) -> None:
    heights = [math.nan if value is None else float(value) for value in values]
    axes.plot(heights, ".-", color=BLUE, drawstyle="steps-mid", markersize=7)
    axes.set(ylim=(0, 1.25 * max(float(value or 0) for value in values)), ylabel=name)
    axes.grid(axis="y")
    unit_ticks(axes.yaxis, unit)
    axes.locator_params(axis="y", nbins=3)


def _name_commits(axes: Axes, series: Series) -> None:
    """As many as fit, those that changed something first."""
    count = len(series.runs)
    gap = math.ceil(count / _MOST_TICKS)
    named: list[int] = []
    for index in (*(change.index for change in series.changes), count - 1, *range(count)):
        if all(abs(index - other) >= gap for other in named):
            named.append(index)
    runs = [series.runs[index] for index in named]
    names = [label(each.commit or each.origin.file, 18) for each in runs]
    axes.set_xticks(named, names, rotation=25, ha="right", rotation_mode="anchor")
    axes.set(xlim=(-0.6, count - 0.4), xlabel="commit, in the order in which they ran")
