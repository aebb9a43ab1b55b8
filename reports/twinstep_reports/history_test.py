import pytest

from .history import separations, series_of
from .testing.samples import MACHINE, failing, passing, result, speed
from .verdicts import verdicts_of


@pytest.fixture
def changes(read):
    """Of one scenario over consecutive days."""

    def find(*runs):
        [series] = series_of(read(*(result(run, day=day) for day, run in enumerate(runs, 1))))
        return [(each.since, each.index, each.what, each.text) for each in series.changes]

    return find


def test_results_are_ordered_by_time_not_by_argument(read):
    noon_in_tokyo = result(passing(), day=2, time="2030-01-01T12:00:00+09:00")
    [series] = series_of(read(result(passing(), day=3), result(passing(), day=1), noon_in_tokyo))
    assert [run.origin.commit for run in series.runs] == ["commit2", "commit1", "commit3"]


def test_a_failure_stays_in_its_series_and_changes_only_the_verdict(changes):
    assert changes(failing(), passing(), failing(), passing()) == [
        (0, 1, "verdict", "fail → pass"),
        (1, 2, "verdict", "pass → fail: step 1, stage gradient, tensor head"),
        (2, 3, "verdict", "fail → pass"),
    ]


def test_speed_changes_only_where_the_intervals_part(changes):
    speeds = [speed(4, 3.8, 4.2), speed(3, 2, 3.8), speed(4, 3.8, 4.1), speed(3, 2.9, 3.1)]
    [(since, index, what, text)] = changes(*(passing(speed=each) for each in speeds))
    assert (since, index, what, text[:6]) == (2, 3, "speed", "slower")


def test_a_slow_slide_is_marked_against_where_it_began(changes):
    runs = [passing(speed=speed(each, each - 0.2, each + 0.2)) for each in (4, 3.7, 3.4, 3.3)]
    assert [change[:3] for change in changes(*runs)] == [(0, 2, "speed")]


def test_a_scripts_rate_is_followed_across_its_own_commits(read):
    def timed(day, rate, data):
        figures = {
            "tokens_per_second": rate,
            "rate": {"value": rate, "low": rate - 1, "high": rate + 1},
            "phase_seconds": {"data": data, "forward": 1},
        }
        return result(passing(speed=figures, tested={"commit": f"mine{day}"}), day=day)

    [series] = series_of(read(timed(1, 100, 0), timed(2, 94, 0.06), timed(3, 50, 1)))
    assert [run.commit for run in series.runs] == ["mine1", "mine2", "mine3"]
    assert [(each.index, each.text) for each in series.changes] == [
        (2, "slower: 94 → 50 tokens/s, most of all in data")
    ]


def test_no_change_of_speed_is_claimed_without_an_interval(changes):
    assert changes(passing(), passing(speed=speed(0.1, None, None))) == []


def test_one_flop_and_one_byte_are_changes_also_across_a_failure(changes):
    before = passing(flops={"needed": str(2**70)})
    after = passing(flops={"needed": str(2**70 + 1)}, memory={"state_bytes_per_rank": [601, 500]})
    assert [each for each in changes(before, failing(), after) if each[2] != "verdict"] == [
        (0, 2, "needed FLOPs", f"{2**70:,} → {2**70 + 1:,}"),
        (0, 2, "memory", "600 → 601 bytes of state per rank"),
    ]


def test_benchmarks_of_other_lengths_are_one_series_without_a_change(changes):
    def bench(steps):
        return passing(bench={"trainers": []}, counts={"steps": steps}, flops={"needed": steps})

    assert changes(bench(10), bench(14), bench(10)) == []


@pytest.mark.parametrize(
    ("other", "why"),
    [
        (
            result(passing(), day=2, machine={**MACHINE, "cores": 64}),
            "another machine (cores: 64, not 2)",
        ),
        (
            result(
                passing(scenario={"precision": "bf16", "zero": {"ranks": 2, "stage": 1}}), day=2
            ),
            "another workload (precision: bf16, not fp32)",
        ),
        (
            result(passing(counts={**passing()["counts"], "tokens": 513}), day=2),
            "another workload (tokens: 513, not 512)",
        ),
        (
            result(passing(execution={"device": "cpu", "threads_per_rank": 8}), day=2),
            "another workload (threads_per_rank: 8, not 1)",
        ),
        (result(passing(finished=True), day=2), "another workload (command: train, not run)"),
    ],
)
def test_unlike_results_are_kept_apart_with_the_reason(read, other, why):
    all_series = series_of(read(result(passing()), other))
    assert [len(each.runs) for each in all_series] == [1, 1]
    assert [each.why for each in separations(all_series)] == [why]


def test_unknown_machines_are_not_taken_for_one(read):
    assert len(series_of(read(*(result(passing(), day=day, machine={}) for day in (1, 2))))) == 2


def test_what_does_not_affect_the_work_does_not_split_a_series(read):
    def in_checkout(folder, **settings):
        return passing(scenario={"data": {"path": f"/{folder}/train.jsonl"}, **settings})

    runner = {**MACHINE, "memory_bytes": 16 * 2**30 - 4096, "system": "Linux 6.2.0 x86_64"}
    later = in_checkout("b", description="new", expect={"min_speedup": 2}) | {"verdict": "fail"}
    [series] = series_of(read(result(in_checkout("a")), result(later, day=2, machine=runner)))
    [change] = series.changes
    assert series.other_causes(change) == ["system: Linux 6.2.0 x86_64, not Linux 6.1.0 x86_64"]


@pytest.mark.parametrize(
    ("commit", "overall", "headline"),
    [("commit2", "pass", "1 passed"), ("commit1", "fail", "1 failed, 1 passed")],
)
def test_a_new_commit_ends_a_failure_and_a_retry_does_not(read, commit, overall, headline):
    results = read(result(failing()), result(passing(), day=2, commit=commit))
    verdicts = verdicts_of(results, series_of(results))
    assert (verdicts.overall, verdicts.headline) == (overall, headline)


@pytest.mark.parametrize(
    ("day", "overall", "headline"),
    [(1, "pass", "1 passed"), (3, "error", "1 could not finish, 1 passed")],
)
def test_a_command_that_stopped_counts_until_a_later_commit(read, day, overall, headline):
    results = read(result(day=day, verdict="error", reason="no disk"), result(passing(), day=2))
    verdicts = verdicts_of(results, series_of(results))
    assert (verdicts.overall, verdicts.headline) == (overall, headline)
