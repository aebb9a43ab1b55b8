"""Decides which figures a page has, draws them, and says what it left out."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from . import wording
from .charts.allowance import errors_chart, ranking_chart
from .charts.bugs import bug_chart
from .charts.canvas import Chart
from .charts.losses import curves_of, losses_chart
from .charts.modules import has_modules, modules_chart
from .charts.resources import memory_chart, packs_chart, phases_chart
from .charts.speed import gate_chart, ladder_chart, speedups_chart
from .charts.timeline import history_chart
from .charts.watched_run import watch_chart
from .gallery import Gallery, Image
from .history import Series
from .likeness import machine_key
from .results import Scenario
from .verdicts import choose

# A figure takes up to half a second, and nobody reads hundreds.
MOST_FIGURES = 8
MOST_ROWS = 24
MOST_BUGS = 100  # the whole catalogue

Drawings = Mapping[Scenario, Callable[[], Chart]]  # not yet drawn, since most may be left out


@dataclass(frozen=True)
class Exhibit:
    image: Image
    scenario: Scenario | None = None


@dataclass(frozen=True)
class Section:
    exhibits: Sequence[Exhibit]
    left_out: str = ""


def draw_sections(
    scenarios: Sequence[Scenario], all_series: Sequence[Series], gallery: Gallery
) -> dict[str, Section]:
    """By topic. The scenarios are in the order of concern."""
    runs = [each for each in scenarios if not each.bug]

    def where(has: Callable[[Scenario], object], chart: Callable[[Scenario], Chart]) -> Drawings:
        return {each: partial(chart, each) for each in runs if has(each)}

    drawings: dict[str, Drawings] = {
        "watch": {
            each: partial(watch_chart, each, each.watch)
            for each in runs
            if each.watch and each.watch.steps
        },
        "errors": where(lambda each: each.comparisons, errors_chart),
        "modules": {
            each: partial(modules_chart, each)
            for each in (scenarios if len(scenarios) == 1 else runs)
            if has_modules(each)
        },
        "losses": where(lambda each: not each.watch and curves_of(each), losses_chart),
        "ladder": where(lambda each: each.trainers, ladder_chart),
        "phases": where(lambda each: each.phase_seconds, phases_chart),
        "memory": where(_has_memory, memory_chart),
        "packs": {each: partial(packs_chart, each, each.packs) for each in runs if each.packs},
        "bugs": {
            each: partial(bug_chart, each, each.bug)
            for each in scenarios
            if each.bug and each.verdict != "skipped"
        },
    }
    slowness = {each: 1 / each.speed.speedup.value for each in runs if each.speed.speedup}
    slowdown = {
        each: each.gate.time_ratio.value for each in runs if each.gate and each.gate.time_ratio
    }
    return {topic: _one_each(topic, each, gallery) for topic, each in drawings.items()} | {
        "ranking": _ranking(runs, gallery),
        "speed": _by_machine("speed", slowness, speedups_chart, gallery),
        "gate": _by_machine("gate", slowdown, gate_chart, gallery),
        "history": _history(all_series, gallery),
    }


def _has_memory(scenario: Scenario) -> bool:
    return bool(scenario.memory.state_bytes_per_rank or scenario.memory.predicted_bytes_by_stage)


def _one_each(topic: str, drawings: Drawings, gallery: Gallery) -> Section:
    most = MOST_BUGS if topic == "bugs" else MOST_FIGURES
    if len(drawings) > most and topic not in ("errors", "bugs"):
        most //= 2  # it is only a sample then, of something that decides no verdict
    chosen = choose(list(drawings), most)
    exhibits = [Exhibit(gallery.add(topic, drawings[each]()), each) for each in chosen]
    return Section(exhibits, _left_out(chosen, list(drawings), "come closest"))


def _ranking(runs: Sequence[Scenario], gallery: Gallery) -> Section:
    """Stands in for the figures of errors that there is no room for."""
    if sum(each.closest is not None for each in runs) <= MOST_FIGURES:
        return Section([])
    return Section([Exhibit(gallery.add("errors", ranking_chart(runs)))])


def _by_machine(
    topic: str,
    slowness: Mapping[Scenario, float],
    chart: Callable[[Sequence[Scenario]], Chart],
    gallery: Gallery,
) -> Section:
    """Two machines never share an axis."""
    machines: dict[Hashable, list[Scenario]] = defaultdict(list)
    for each in sorted(slowness, key=lambda each: -slowness[each]):
        machines[machine_key(each.origin)].append(each)
    groups = [choose(group, MOST_ROWS) for group in machines.values()][:MOST_FIGURES]
    exhibits = [Exhibit(gallery.add(topic, chart(group))) for group in groups]
    chosen = [each for group in groups for each in group]
    return Section(exhibits, _left_out(chosen, list(slowness), "are slowest"))


def _history(all_series: Sequence[Series], gallery: Gallery) -> Section:
    histories = [each for each in all_series if len(each.runs) > 1]
    histories.sort(key=lambda each: (not each.runs[-1].failed, not each.changes))
    chosen, rest = histories[:MOST_FIGURES], histories[MOST_FIGURES:]
    exhibits = [Exhibit(gallery.add("history", history_chart(each))) for each in chosen]
    if not rest:
        return Section(exhibits)
    return Section(
        exhibits,
        f"Drawn: {len(chosen)} of {len(histories):,} series, those that fail or changed first. "
        f"Left out: {wording.some_of([each.name for each in rest])}.",
    )


def _left_out(chosen: Sequence[Scenario], every: Sequence[Scenario], next_best: str) -> str:
    rest = [each for each in every if each not in chosen]
    if not rest:
        return ""
    failing = sum(each.failed for each in rest)
    return (
        f"Drawn: {len(chosen)} of {len(every):,} scenarios, those that fail or {next_best} first. "
        f"Left out: {wording.some_of([each.name for each in rest])}"
        + (f", of which {failing:,} did not pass." if failing else ".")
    )
