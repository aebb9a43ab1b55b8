"""Speed-ups and time ratios with their intervals, and the ladder of techniques."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from .. import wording
from ..likeness import describe_machine
from ..results import Interval, Scenario, Trainer
from .canvas import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    SKY,
    VERMILION,
    WIDE,
    Chart,
    add_legend,
    name_rows,
    new_figure,
    note_rows,
)

_TRAINER_LOOKS = {
    "reference": ("reference", GREY, ""),
    "ladder": ("the ladder, one technique more in each row", BLUE, ""),
    "versus": ("other settings", SKY, ".."),
    "peer": ("another trainer", ORANGE, "//"),
}


def speedups_chart(scenarios: Sequence[Scenario]) -> Chart:
    """Of scenarios on one machine."""
    rows = [(each.name, each.speed.speedup) for each in scenarios if each.speed.speedup]
    machine = describe_machine(scenarios[0].origin)
    figure = new_figure(f"On {machine}", WIDE, _height(len(rows)))
    axes = figure.subplots()
    _draw_intervals(axes, rows)
    axes.set_xlabel("speed over the reference's, with its 95% interval (right is faster)")
    caption = "Each row is a workload against its own reference, timed in turns with it."
    return Chart(figure, "Speed-ups", caption)


def gate_chart(scenarios: Sequence[Scenario]) -> Chart:
    """Of scenarios on one machine."""
    gates = [(each.name, each.gate) for each in scenarios if each.gate]
    rows = [(name, gate.time_ratio) for name, gate in gates if gate.time_ratio]
    limits = {1 + gate.max_slowdown for _, gate in gates if gate.max_slowdown is not None}
    machine = describe_machine(scenarios[0].origin)
    figure = new_figure(f"On {machine}", WIDE, _height(len(rows)) + 0.3)
    axes = figure.subplots()
    _draw_intervals(axes, rows, limits=sorted(limits))
    axes.set_xlabel("the head's time over the base's, with its 95% interval (left is faster)")
    add_legend(figure, axes)
    return Chart(figure, "Head against base", "Each row is one workload, timed on both sides.")


def ladder_chart(scenario: Scenario) -> Chart:
    trainers = scenario.trainers
    fractions = [each.speed.ceiling_fraction or 0 for each in trainers]
    figure = new_figure(scenario.name, WIDE, _height(len(trainers)) + 0.5)
    axes = figure.subplots()
    for kind in dict.fromkeys(each.kind for each in trainers):
        name, colour, hatch = _TRAINER_LOOKS.get(kind, _TRAINER_LOOKS["peer"])
        rows = [row for row, each in enumerate(trainers) if each.kind == kind]
        widths = [fractions[row] for row in rows]
        bars = axes.barh(rows, widths, 0.7, color=colour, hatch=hatch, label=name)
        axes.bar_label(bars, [wording.factor(each) if each else "" for each in widths], padding=3)
    axes.axvline(1, color=INK, linestyle="--", linewidth=1, label="the ceiling")
    axes.set(xlim=(0, 1.07 * max(1, *fractions)), xlabel="needed FLOP/s over the ceiling")
    name_rows(axes, [each.name for each in trainers])
    note_rows(axes, [_rates(each) for each in trainers])
    add_legend(figure, axes)
    caption = (
        "The ceiling is the best large matrix product of the same run: "
        f"{wording.in_units(scenario.matmul_ceiling, 'FLOP/s')} at the scenario's precision and "
        "threads. In brackets are 95% intervals."
    )
    return Chart(figure, scenario.name, caption)


def _rates(trainer: Trainer) -> str:
    """The ladder stands against the reference, if any, and all else against the scenario."""
    rate = f"{wording.number(trainer.speed.tokens_per_second)} tokens/s"
    speedup = trainer.speed.speedup
    if trainer.kind == "reference":
        return rate
    if trainer.against_scenario and not (speedup and trainer.kind == "ladder"):
        return f"{rate}, {wording.interval(trainer.against_scenario)} the scenario"
    return f"{rate}, {wording.interval(speedup)} the reference" if speedup else rate


def _height(rows: int) -> float:
    return 1 + 0.24 * rows


def _draw_intervals(
    axes: Axes, rows: Sequence[tuple[str, Interval]], limits: Sequence[float] = ()
) -> None:
    # Logarithmic, so that twice and half lie equally far from 1.
    axes.set_xscale("log")
    ends = [end for _, each in rows for end in (each.low, each.value, each.high)]
    ends = [1, *limits, *(end for end in ends if 0 < end < math.inf)]
    margin = max(1.02, (max(ends) / min(ends)) ** 0.05)
    left, right = min(ends) / margin, max(ends) * margin
    axes.set_xlim(left, right)
    if right / left < 6:
        axes.xaxis.set_major_locator(MaxNLocator(10, steps=[1, 2, 5, 10]))
    else:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if right / left < 1000 else (1,)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{wording.TIMES}"))

    for row, (_, each) in enumerate(rows):
        if each.bounded:
            axes.plot([each.low, each.high], [row, row], "|-", color=BLUE, markersize=8)
    axes.plot([each.value for _, each in rows], range(len(rows)), "o", color=BLUE)
    axes.axvline(1, color=INK, linewidth=1, zorder=1)
    for limit in limits:
        name = f"the limit: {wording.percent(limit - 1)} slower"
        axes.axvline(limit, color=VERMILION, linestyle="--", linewidth=1, label=name)
    axes.grid()
    name_rows(axes, [name for name, _ in rows])
    note_rows(axes, [wording.interval(each) for _, each in rows])
