"""Every case of the corpus keeps its frozen verdict. ci/checks/corpus runs and freezes them."""

import os
import runpy
import sys

import pytest
from commands import HERE, TRAINERS
from corpus import NO_RUN, RIGHT, Case, freeze, merit, outcomes_of, read_cases
from corpus_runs import run_case
from unattended import describe

CASES = read_cases()
SCENARIOS = HERE.parents[2] / "scenarios"
# Not marked long, so that the quick tests cover repro of a script, --resume and a Trainer.
QUICK = {
    "bug schedule-restarts-on-resume",
    "stock smoothing-accumulated",
}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=[] if case.name in QUICK else pytest.mark.long)
        for case in CASES
    ],
)
def test_a_case_keeps_its_frozen_verdict(case, program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a forked script writes where it runs
    results = run_case(case, program)
    today, today_broken = outcomes_of(case, results)
    print(*map(describe, results), sep="\n")
    if os.environ.get("TWINSTEP_FREEZE"):
        freeze(case.name, today, today_broken)
    else:
        assert case.is_as_frozen(today, today_broken), f"{today} and {today_broken}, for {case}"


def subjects_of(kind):
    return {case.name.split()[1] for case in CASES if case.name.split()[0] == kind}


def test_the_corpus_has_the_catalogue_and_the_stock_trainers(monkeypatch):
    assert len({case.name for case in CASES}) == len(CASES)
    files = [*SCENARIOS.glob("bugs/*.toml"), *SCENARIOS.glob("scripts/*.toml")]
    bugs = {file.stem for file in files if "\nnot_applicable" not in file.read_text()}
    assert subjects_of("bug") == bugs
    monkeypatch.setattr(sys, "argv", ["stock_trainers.py"])
    assert subjects_of("stock") == set(runpy.run_path(HERE / "stock_trainers.py")["TRAINERS"])


@pytest.mark.skipif(not TRAINERS.exists(), reason="needs the shared trainers")
def test_the_corpus_has_every_shared_trainer_that_check_can_run():
    rows = [line.split("\t") for line in (TRAINERS / "expected.tsv").read_text().splitlines()[1:]]
    assert subjects_of("shared") >= {row[0] for row in rows if "watch" not in row[1]}


@pytest.mark.parametrize(
    ("right", "best_first"),
    [
        ("pass", ["pass", "warning", "incomplete", "error", "fail gradient"]),
        ("warning", ["warning", "pass", "incomplete", "error", "fail update"]),
        ("fail update", ["fail update", "fail gradient", "incomplete", "error", "warning"]),
        ("fail", ["fail data", "fail data, unexplained", "incomplete", "error", "pass"]),
        ("pass|incomplete", ["incomplete", "warning", "error", "fail loss"]),
    ],
)
def test_outcomes_are_ranked(right, best_first):
    merits = [merit(outcome, right) for outcome in best_first]
    assert merits == sorted(set(merits), reverse=True)
    assert merits[0] == RIGHT


def test_a_failure_without_its_words_is_unexplained():
    result = {"verdict": "fail", "first_divergence": {"stage": "update", "hint": "it is uphill"}}
    case = Case("a", "fail", "?", NO_RUN, NO_RUN, "uphill")
    assert outcomes_of(case, [result]) == ("fail update", NO_RUN)
    case = Case("a", "pass", "?", "fail", "?", "too large")
    assert outcomes_of(case, [{"verdict": "pass"}, result]) == ("pass", "fail update, unexplained")


def test_freezing_takes_a_better_verdict_and_refuses_a_worse_one(tmp_path):
    table = tmp_path / "corpus.tsv"
    table.write_text("header\na\tpass\t?\t-\t-\nb\tpass\tincomplete\tfail\tincomplete\twords\n")
    freeze("a", "error", NO_RUN, table)
    freeze("b", "pass", "incomplete", table)
    better = "header\na\tpass\terror\t-\t-\nb\tpass\tpass\tfail\tincomplete\twords\n"
    assert table.read_text() == better
    for worse in (("incomplete", "fail gradient"), ("pass", "pass")):
        with pytest.raises(ValueError, match="b got worse"):
            freeze("b", *worse, table)
    assert table.read_text() == better


def test_freezing_keeps_the_choices_of_other_processors(tmp_path):
    table, text = tmp_path / "corpus.tsv", "header\na\tpass|incomplete\tpass|incomplete\t-\t-\n"
    table.write_text(text)
    freeze("a", "incomplete", NO_RUN, table)
    with pytest.raises(ValueError, match="a got worse"):
        freeze("a", "fail gradient", NO_RUN, table)
    assert table.read_text() == text
