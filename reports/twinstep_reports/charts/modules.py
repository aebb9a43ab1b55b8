"""Error over allowance in the model's order, which shows where a fault begins."""

import re
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes

from .. import wording
from ..results import Comparison, Scenario
from .canvas import BLUE, GREY, INK, ORANGE, WIDE, Chart, add_legend, label, new_figure
from .ratio_scale import RatioScale

_MOST_LABELS = 32


def has_modules(scenario: Scenario) -> bool:
    return any(each.module is not None and each.error for each in scenario.comparisons)


def _worst(comparisons: Sequence[Comparison], direction: str) -> dict[str, float]:
    worst: dict[str, float] = {}
    for each in comparisons:
        if each.module is not None and each.direction == direction:
            worst[each.module] = max(each.ratio, worst.get(each.module, 0))
    return worst


def _in_the_models_order(forward: Sequence[str], backward: Sequence[str]) -> list[str]:
    """Each list is in the order in which its passes ran."""
    return list(dict.fromkeys([*forward, *reversed(backward)]))


def modules_chart(scenario: Scenario) -> Chart:
    failure = scenario.divergence
    shown = [each for each in scenario.comparisons if not failure or each.step == failure.step]
    forward, backward = _worst(shown, "forward"), _worst(shown, "backward")
    modules = _in_the_models_order(list(forward), list(backward))
    whole: dict[str, float] = {}
    for each in shown:
        owner = each.tensor.rpartition(".")[0]
        if each.module is None and each.stage == "gradient" and each.tensor and owner in modules:
            whole[owner] = max(each.ratio, whole.get(owner, 0))

    scale = RatioScale([*forward.values(), *backward.values(), *whole.values()])
    figure = new_figure(scenario.name, WIDE, 4.6)
    axes = figure.subplots()
    place = {name: number for number, name in enumerate(modules)}
    for name, ratios, colour, marker in (
        ("its parameters' gradient, through the whole model", whole, GREY, "_"),
        ("forward", forward, ORANGE, ">"),
        ("backward", backward, BLUE, "<"),
    ):
        if ratios:
            heights = [scale.position(each) for each in ratios.values()]
            axes.plot([place[each] for each in ratios], heights, marker, color=colour, label=name)
    named = failure.module if failure and failure.module in place else None
    if failure and named is not None:
        axes.plot(
            place[named],
            scale.position(failure.ratio),
            "o",
            markersize=13,
            fillstyle="none",
            color=INK,
            label="first wrong module",
        )
    scale.along_y(axes)
    _name_columns(axes, place, named)
    add_legend(figure, axes)

    caption = f"{wording.counted(len(modules), 'module')}, from the input to the output."
    if failure and named is not None:
        caption += f" The first that is wrong: {wording.place(failure)}."
    return Chart(figure, scenario.name, caption)


def _name_columns(axes: Axes, place: Mapping[str, int], wrong: str | None) -> None:
    """Where not all fit, the numbered blocks and the wrong module."""
    names = list(place)
    if len(names) > _MOST_LABELS:
        blocks = [each for each in names if re.fullmatch(r"\D*\.\d+", each)] or names
        names = blocks[:: -(-len(blocks) // _MOST_LABELS)]
        if wrong is not None:
            room = len(place) / (2 * _MOST_LABELS)
            names = [wrong, *(each for each in names if abs(place[each] - place[wrong]) > room)]
    labels = [label(each or "the model itself", 36) for each in names]
    axes.set_xticks([place[each] for each in names], labels, rotation=50, ha="right", size=7)
    axes.grid(axis="y")
