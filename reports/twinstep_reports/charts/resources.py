"""Where a step's time goes, what a rank holds, and how full the packs are."""

from collections.abc import Mapping

from matplotlib.axes import Axes

from .. import wording
from ..results import Packs, Scenario
from .canvas import (
    BLUE,
    HALF,
    INK,
    ORANGE,
    SKY,
    WIDE,
    Chart,
    add_legend,
    name_rows,
    new_figure,
    note_rows,
    unit_ticks,
    whole_ticks,
)

_MOST_SHARES = 14
_MOST_PACKS = 64


def phases_chart(scenario: Scenario) -> Chart:
    tables = {"phase": scenario.phase_seconds, "operation": scenario.operation_seconds}
    tables = {name: _with_the_rest_merged(each) for name, each in tables.items() if each}
    rows = max(map(len, tables.values()))
    figure = new_figure(scenario.name, WIDE if len(tables) > 1 else HALF, 1 + 0.21 * max(rows, 7))
    panels = figure.subplots(1, len(tables), squeeze=False)[0]
    for axes, (name, seconds) in zip(panels, tables.items(), strict=True):
        _draw_shares(axes, name, seconds)
    total = wording.seconds(sum(scenario.phase_seconds.values()))
    return Chart(figure, scenario.name, f"Where the {total} of a step go.")


def memory_chart(scenario: Scenario) -> Chart:
    memory = scenario.memory
    predicted, measured = memory.predicted_bytes_by_stage, memory.state_bytes_per_rank
    ticks = {
        stage: f"ZeRO-{stage}\n{wording.in_units(size, 'B')}"
        for stage, size in enumerate(predicted)
    }
    figure = new_figure(scenario.name, HALF, 2.7)
    axes = figure.subplots()
    caption = ["Weights, gradients and optimizer state."]
    if predicted:
        axes.bar(range(len(predicted)), predicted, 0.6, color=SKY, label="predicted")
    if measured:
        known = memory.zero_stage is not None
        place = len(predicted) if memory.zero_stage is None else memory.zero_stage
        ticks.setdefault(place, f"ZeRO-{place}" if known else "this run")
        spread = [
            place + 0.5 * ((rank + 0.5) / len(measured) - 0.5) for rank in range(len(measured))
        ]
        axes.plot(spread, measured, "D", color=INK, label="measured, on each rank")
        caption.append(
            f"Measured on {wording.counted(len(measured), 'rank')}: "
            f"at most {wording.in_units(max(measured), 'B')}."
        )
    if len(measured) == 1 and predicted:
        caption.append("A single rank shards nothing.")
    if not predicted:
        caption.append("The result predicts no other stage.")
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(xlim=(min(ticks) - 0.6, max(ticks) + 0.6), ylabel="state per rank")
    axes.set_ylim(0, 1.1 * max(1, *predicted, *measured))
    axes.grid(axis="y")
    unit_ticks(axes.yaxis, "B")
    add_legend(figure, axes)
    return Chart(figure, scenario.name, " ".join(caption))


def packs_chart(scenario: Scenario, packs: Packs) -> Chart:
    tokens, padding = packs.tokens[:_MOST_PACKS], packs.padding[:_MOST_PACKS]
    places = range(1, len(tokens) + 1)
    figure = new_figure(scenario.name, HALF, 2.7)
    axes = figure.subplots()
    axes.bar(places, tokens, color=BLUE, label="real tokens")
    if any(padding):
        axes.bar(places, padding, bottom=tokens, color=ORANGE, hatch="///", label="padding")
    axes.axhline(packs.capacity, color=INK, linestyle="--", linewidth=1, label="capacity")
    axes.set(xlim=(0.3, len(tokens) + 0.7), xlabel="micro-batch", ylabel="tokens")
    whole_ticks(axes.xaxis)
    add_legend(figure, axes)

    room = len(packs.tokens) * packs.capacity
    caption = (
        f"Real tokens fill {wording.percent(sum(packs.tokens) / room)} of the first "
        f"{len(packs.tokens):,} micro-batches, and padding "
        f"{wording.percent(sum(packs.padding) / room)}."
    )
    if len(tokens) < len(packs.tokens):
        caption += f" Only {len(tokens)} are drawn."
    return Chart(figure, scenario.name, caption)


def _with_the_rest_merged(seconds: Mapping[str, float]) -> Mapping[str, float]:
    if len(seconds) <= _MOST_SHARES:
        return seconds
    longest = sorted(seconds.items(), key=lambda item: -item[1])
    kept, rest = longest[: _MOST_SHARES - 1], longest[_MOST_SHARES - 1 :]
    return dict([*kept, (f"the {len(rest)} shortest", sum(time for _, time in rest))])


def _draw_shares(axes: Axes, name: str, seconds: Mapping[str, float]) -> None:
    total = sum(seconds.values())
    shares = [100 * time / total for time in seconds.values()]
    bars = axes.barh(range(len(shares)), shares, 0.7, color=BLUE)
    axes.bar_label(bars, [f"{share:.1f}%" for share in shares], padding=3)
    axes.set(xlim=(0, 1.2 * max(shares)), xlabel=f"percent of the step, by {name}")
    name_rows(axes, list(seconds))
    note_rows(axes, [wording.seconds(time) for time in seconds.values()])
