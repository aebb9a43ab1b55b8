"""Error over allowance: by step and tensor, and over many scenarios."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from matplotlib.axes import Axes

from .. import wording
from ..results import STAGES, Comparison, Scenario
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
    whole_ticks,
)
from .ratio_scale import RatioScale

Key = TypeVar("Key")
Ratios = Mapping[str, Mapping[Key, float]]  # by stage, then by step or tensor

_MOST_TENSORS = 14
_MOST_MARKERS = 40
_EXACT_STAGES = ("start", "data", "counters", "state")
_LOOKS = {
    "loss": (SKY, "o"),
    "gradient": (BLUE, "s"),
    "grad_norm": (INK, "^"),
    "update": (ORANGE, "D"),
    # These are seldom drawn: only where they are not exact.
    "start": (GREY, "<"),
    "data": (GREY, "v"),
    "counters": (GREY, "P"),
    "state": (GREY, "X"),
}


def _look(stage: str) -> dict[str, Any]:
    colour, marker = _LOOKS.get(stage, (INK, "*"))
    return {"color": colour, "marker": marker}


def worst_by(comparisons: Iterable[Comparison], key: Callable[[Comparison], Key]) -> Ratios[Key]:
    """The stages are in the order in which they are judged."""
    worst: dict[str, dict[Key, float]] = defaultdict(dict, {stage: {} for stage in STAGES})
    for each in comparisons:
        of_stage = worst[each.stage]
        of_stage[key(each)] = max(each.ratio, of_stage.get(key(each), 0))
    return {stage: ratios for stage, ratios in worst.items() if ratios}


def errors_chart(scenario: Scenario) -> Chart:
    every_stage = worst_by(scenario.comparisons, lambda each: each.step)
    exact = [
        stage
        for stage, ratios in every_stage.items()
        if stage in _EXACT_STAGES and not any(ratios.values())
    ]
    by_step = {stage: ratios for stage, ratios in every_stage.items() if stage not in exact}
    named = (each for each in scenario.comparisons if each.tensor and each.stage not in exact)
    by_tensor = worst_by(named, lambda each: each.tensor)
    tensors = _worst_first(by_tensor)
    shown = tensors[:_MOST_TENSORS]

    drawn = [ratio for ratios in by_step.values() for ratio in ratios.values()]
    drawn += [ratios[name] for ratios in by_tensor.values() for name in shown if name in ratios]
    scale = RatioScale(drawn)
    figure = new_figure(scenario.name, WIDE, max(2.8, 1.3 + 0.17 * len(shown)))
    panels = figure.subplots(1, 2 if shown else 1, squeeze=False)[0]
    _draw_steps(panels[0], by_step, scale, scenario.divergence)
    if shown:
        _draw_tensors(panels[1], by_tensor, shown, scale)
    add_legend(figure, panels[0])

    caption = []
    if closest := scenario.closest:
        lead = "First divergence" if scenario.divergence else "Closest"
        size = f", at {wording.ratio(closest.ratio)} times its allowance"
        caption.append(f"{lead}: {wording.place(closest)}{size if closest.allowed > 0 else ''}.")
    if len(shown) < len(tensors):
        caption.append(f"The worst {len(shown)} of {len(tensors):,} tensors are shown.")
    if exact:
        caption.append(f"Exact, and not drawn: {', '.join(exact)}.")
    return Chart(figure, scenario.name, " ".join(caption))


def ranking_chart(scenarios: Sequence[Scenario]) -> Chart:
    ratios = sorted((each.closest.ratio for each in scenarios if each.closest), reverse=True)
    failing = sum(ratio > 1 for ratio in ratios)
    scale = RatioScale(ratios)
    figure = new_figure("Every scenario", WIDE, 2.8)
    axes = figure.subplots()
    ranks, heights = range(1, len(ratios) + 1), [scale.position(ratio) for ratio in ratios]
    for part, name, colour, marker in (
        (slice(failing), "beyond the allowance", VERMILION, "X"),
        (slice(failing, None), "within it", BLUE, "."),
    ):
        if ranks[part]:
            name = f"{name} ({len(ranks[part]):,})"
            axes.plot(ranks[part], heights[part], marker, color=colour, label=name)
    scale.along_y(axes)
    axes.set_xlabel("scenarios, the worst first")
    whole_ticks(axes.xaxis)
    add_legend(figure, axes)
    return Chart(
        figure, "Every scenario", "Each one's first divergence, or else its closest error."
    )


def _worst_first(by_tensor: Ratios[str]) -> list[str]:
    pairs = [pair for ratios in by_tensor.values() for pair in ratios.items()]
    return list(dict.fromkeys(name for name, _ in sorted(pairs, key=lambda pair: -pair[1])))


def _draw_steps(
    axes: Axes, by_step: Ratios[int], scale: RatioScale, divergence: Comparison | None
) -> None:
    for stage, ratios in by_step.items():
        steps = sorted(ratios)
        axes.plot(
            steps,
            [scale.position(ratios[step]) for step in steps],
            label=stage if stage in STAGES else "another stage",
            linewidth=1.2 if len(steps) <= _MOST_MARKERS else 0.6,
            markevery=1 + len(steps) // _MOST_MARKERS,
            **_look(stage),
        )
    if divergence and divergence.stage in by_step:
        worst = scale.position(by_step[divergence.stage][divergence.step])
        ring: dict[str, Any] = {"markersize": 13, "fillstyle": "none", "color": INK}
        axes.plot(divergence.step, worst, "o", label="first divergence", **ring)
    steps = [step for ratios in by_step.values() for step in ratios] or [1]
    margin = max(0.5, (max(steps) - min(steps)) / 30)
    axes.set(xlim=(min(steps) - margin, max(steps) + margin), xlabel="step")
    axes.set_title("by step: the worst of each stage", pad=14)
    axes.grid(axis="y")
    whole_ticks(axes.xaxis)
    scale.along_y(axes)


def _draw_tensors(
    axes: Axes, by_tensor: Ratios[str], tensors: Sequence[str], scale: RatioScale
) -> None:
    for stage, ratios in by_tensor.items():
        rows = [row for row, name in enumerate(tensors) if name in ratios]
        across = [scale.position(ratios[tensors[row]]) for row in rows]
        axes.plot(across, rows, linestyle="none", **_look(stage))
    axes.set_title("by tensor: its worst step", pad=14)
    axes.grid(axis="y")
    name_rows(axes, tensors)
    scale.along_x(axes)
