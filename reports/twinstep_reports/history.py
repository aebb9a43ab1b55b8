"""Sorts scenarios into series that may be compared, and finds where each one changed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from . import wording
from .likeness import differences, machine_key, why_apart, work_asked, work_done
from .results import Interval, Result, Scenario

_RUN_TO_RUN = 1.1  # a rate differs by this much between runs, beyond the scatter of its steps


@dataclass(frozen=True)
class Change:
    since: int  # the index of the run that it is measured from
    index: int  # of the first run that shows it
    what: str  # verdict, speed, rate, gate, needed FLOPs or memory
    text: str


@dataclass(frozen=True, eq=False)
class Series:
    """One workload on one machine, oldest first."""

    runs: Sequence[Scenario]

    @property
    def name(self) -> str:
        return self.runs[0].name

    @property
    def current(self) -> Sequence[Scenario]:
        """Every run of the newest commit, so that a retry that passes hides no failure."""
        newest = self.runs[-1].commit
        return [run for run in self.runs if run.commit == newest or not run.origin.time]

    @property
    def typical(self) -> Scenario:
        """A run that got to its end, if any did."""
        return next((run for run in self.runs if work_done(run) is not None), self.runs[0])

    @cached_property
    def changes(self) -> Sequence[Change]:
        found = [
            *_verdict_changes(self.runs),
            *_speed_changes(self.runs),
            *_rate_changes(self.runs),
            *_gate_changes(self.runs),
            *_flops_changes(self.runs),
            *_memory_changes(self.runs),
        ]
        return sorted(found, key=lambda change: change.index)

    def other_causes(self, change: Change) -> list[str]:
        """What else is new beside the commit, and may be to blame."""
        return differences(*(_surroundings(self.runs[at]) for at in (change.index, change.since)))


@dataclass(frozen=True)
class Separation:
    series: Series
    other: Series  # the first one of the same name
    why: str


def oldest_first(results: Sequence[Result]) -> list[Result]:
    """Those without a time come first, in the order given."""
    return sorted(results, key=lambda each: each.origin.time.timestamp() if each.origin.time else 0)


def series_of(results: Sequence[Result]) -> list[Series]:
    alike: dict[Hashable, list[Scenario]] = defaultdict(list)
    for result in oldest_first(results):
        machine = machine_key(result.origin)
        for run in result.scenarios:
            alike[machine, run.name, frozenset(work_asked(run).items())].append(run)
    return [series for runs in alike.values() for series in _split_by_work_done(runs)]


def separations(all_series: Sequence[Series]) -> list[Separation]:
    """Series that share a name, and so might be taken for one."""
    first: dict[str, Series] = {}
    found = []
    for series in all_series:
        other = first.setdefault(series.name, series)
        if other is not series:
            found.append(Separation(series, other, why_apart(series.typical, other.typical)))
    return found


def needed_flops(run: Scenario) -> int | None:
    """None for a run that stopped early, whose total is of fewer steps."""
    return None if work_done(run) is None else run.needed_flops


def state_bytes(run: Scenario) -> int | None:
    """Of the rank that holds most. Peak resident memory is too noisy to mark."""
    held = run.memory.state_bytes_per_rank
    return round(max(held)) if held else None


def _surroundings(run: Scenario) -> dict[str, str]:
    versions = {
        key.removeprefix("versions."): each
        for key, each in run.tested.items()
        if key.startswith("versions.")
    }
    return {"system": run.origin.machine.get("system", ""), **run.origin.libraries, **versions}


def _split_by_work_done(runs: Sequence[Scenario]) -> list[Series]:
    # A run that stopped early has no counts to go by. It stays with the run before it, since a
    # failure is what a history is there to show.
    done = [work_done(run) for run in runs]
    work = next((each for each in done if each is not None), {})
    alike: dict[Hashable, list[Scenario]] = defaultdict(list)
    for run, its_work in zip(runs, done, strict=True):
        work = work if its_work is None else its_work
        alike[frozenset(work.items())].append(run)
    return [Series(each) for each in alike.values()]


def _verdict_changes(runs: Sequence[Scenario]) -> Iterator[Change]:
    for index, (before, after) in enumerate(pairwise(runs), start=1):
        if before.verdict != after.verdict:
            why = after.reason
            if after.failed and after.divergence:
                why = wording.place(after.divergence)
            text = f"{before.verdict} → {after.verdict}"
            yield Change(index - 1, index, "verdict", f"{text}: {why}" if why else text)


def _partings(
    runs: Sequence[Scenario], read: Callable[[Scenario], Interval | None]
) -> Iterator[tuple[int, int, Interval, Interval]]:
    """Pairs of runs whose intervals do not overlap, with those."""
    level: list[tuple[int, Interval]] = []  # the timed runs since the last change
    for index, run in enumerate(runs):
        if (now := read(run)) is None:
            continue
        # Against the level's first run too, or a slow slide would never be marked.
        for since, before in level[-1:] + level[:1]:
            if not before.overlaps(now):
                yield since, index, before, now
                level = []
                break
        level.append((index, now))


def _speed_changes(runs: Sequence[Scenario]) -> Iterator[Change]:
    for since, index, before, now in _partings(runs, lambda run: run.speed.speedup):
        word = "faster" if now.value > before.value else "slower"
        text = f"{word}: a speed-up of {wording.interval(before)} → {wording.interval(now)}"
        yield Change(since, index, "speed", text)


def _rate_changes(runs: Sequence[Scenario]) -> Iterator[Change]:
    def widened(run: Scenario) -> Interval | None:
        rate = run.speed.rate
        return rate and Interval(
            rate.value, rate.low / _RUN_TO_RUN**0.5, rate.high * _RUN_TO_RUN**0.5
        )

    for since, index, before, now in _partings(runs, widened):
        word = "faster" if now.value > before.value else "slower"
        unit = "tokens/s" if runs[index].speed.tokens_per_second else "steps/s"
        text = f"{word}: {wording.number(before.value)} → {wording.number(now.value)} {unit}"
        earlier, phases = runs[since].phase_seconds, runs[index].phase_seconds
        if phases:
            most = max(phases, key=lambda name: abs(phases[name] - earlier.get(name, 0)))
            text += f", most of all in {most}"
        yield Change(since, index, "rate", text)


def _gate_changes(runs: Sequence[Scenario]) -> Iterator[Change]:
    def of_scripts(run: Scenario) -> Interval | None:
        return run.gate.time_ratio if run.gate and run.gate.scripts else None

    for since, index, before, now in _partings(runs, of_scripts):
        text = f"head's time over base's: {wording.interval(before)} → {wording.interval(now)}"
        yield Change(since, index, "gate", text)


def _flops_changes(runs: Sequence[Scenario]) -> Iterator[Change]:
    last_by_steps: dict[str | None, tuple[int, int]] = {}  # benchmarks differ in their rounds
    for index, run in enumerate(runs):
        if (now := needed_flops(run)) is None:
            continue
        since, before = last_by_steps.get(run.counts.get("steps"), (index, now))
        if now != before:
            yield Change(since, index, "needed FLOPs", f"{before:,} → {now:,}")
        last_by_steps[run.counts.get("steps")] = index, now


def _memory_changes(runs: Sequence[Scenario]) -> Iterator[Change]:
    known = [(index, held) for index, run in enumerate(runs) if (held := state_bytes(run))]
    for (since, before), (index, now) in pairwise(known):
        if now != before:
            yield Change(since, index, "memory", f"{before:,} → {now:,} bytes of state per rank")
