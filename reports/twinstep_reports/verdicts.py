"""What the top of the page says, and which scenarios deserve a figure."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from .history import Series, oldest_first
from .likeness import machine_key
from .results import VERDICTS, Origin, Result, Scenario

_OUTCOMES = {
    "fail": "failed",
    "error": "could not finish",
    "incomplete": "incomplete",
    "pass": "passed",
    "skipped": "skipped",
}
# A pass means something else for these commands.
_PASSES = {"repro": "reproduced", "bench": "ran unjudged", "train": "ran unjudged"}


@dataclass(frozen=True)
class Verdicts:
    overall: str
    headline: str
    summary: str  # of the one result that stands, if there is just one
    scenarios: Sequence[Scenario]  # of each series' newest commit, in the order of concern
    stopped: Sequence[Result]  # commands that ended before they had a scenario to report
    earlier: Sequence[Scenario]  # those that only the history shows
    repeated_names: Set[str]  # which need their file's name beside them

    @cached_property
    def machines(self) -> int:
        return len({machine_key(each.origin) for each in self.scenarios})

    @cached_property
    def commit(self) -> str:
        """Of the scripts that were checked. A result's own commit is then only Twinstep's."""
        return ", ".join(sorted({each.tested.get("commit", "") for each in self.scenarios} - {""}))

    @cached_property
    def timed(self) -> bool:
        return any(each.speed.speedup or each.speed.tokens_per_second for each in self.scenarios)

    @cached_property
    def noted(self) -> Sequence[Scenario]:
        """Those with something to say that is not the cause of a failure."""
        return [
            each
            for each in self.scenarios
            if each.notices
            or each.warnings
            or (not each.failed and (each.reason or each.not_checked))
        ]


def outcome(scenario: Scenario) -> str:
    if scenario.verdict == "pass":
        return _PASSES.get(scenario.kind, "passed")
    if scenario.verdict == "fail" and scenario.kind == "repro":
        return "not reproduced"
    return _OUTCOMES[scenario.verdict]


def verdicts_of(results: Sequence[Result], all_series: Sequence[Series]) -> Verdicts:
    current = {run for series in all_series for run in series.current}
    every = [run for result in results for run in result.scenarios]
    scenarios = sorted((run for run in every if run in current), key=_concern)
    stopped = [result for result in results if result.reason or not result.scenarios]

    newest = oldest_first(results)[-1].origin
    standing = [result for result in results if _still_stands(result, current, newest)]
    outcomes = [(run.verdict, outcome(run)) for run in scenarios]
    outcomes += [("error", _OUTCOMES["error"]) for each in standing if each.reason]
    tally = Counter(word for _, word in sorted(outcomes, key=lambda pair: VERDICTS.index(pair[0])))
    judged: list[Scenario | Result] = [*scenarios, *standing]
    names = Counter(run.name for run in scenarios)
    return Verdicts(
        overall=min((each.verdict for each in judged), key=VERDICTS.index),
        headline=", ".join(f"{count:,} {word}" for word, count in tally.items()) or "No scenarios",
        summary=standing[0].summary if len(standing) == 1 else "",
        scenarios=scenarios,
        stopped=stopped,
        earlier=[run for run in every if run not in current],
        repeated_names={name for name, count in names.items() if count > 1},
    )


def choose(scenarios: Sequence[Scenario], most: int) -> list[Scenario]:
    """The failing, then the others, each in their order. Failures leave a quarter of the room."""
    failing = [each for each in scenarios if each.failed]
    others = [each for each in scenarios if not each.failed]
    failing = failing[: most - min(len(others), most // 4)]
    return failing + others[: most - len(failing)]


def _still_stands(result: Result, current: Set[Scenario], newest: Origin) -> bool:
    if result.scenarios:
        return all(each in current for each in result.scenarios)
    return result.origin.commit == newest.commit or not result.origin.time


def _concern(scenario: Scenario) -> tuple[int, float]:
    # A reproduced bug's error is meant to be large, so bugs keep the catalogue's order.
    closest = None if scenario.bug else scenario.closest
    return VERDICTS.index(scenario.verdict), -closest.ratio if closest else 0
