"""Reports of what the program itself writes, so that the two cannot drift apart."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from . import wording

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ.get("TWINSTEP_PROGRAM", ROOT / "build" / "cpu" / "twinstep")
SCENARIO = ROOT / "scenarios" / "quick" / "llama-packed.toml"
SMALL = ["--set", "steps=2", "--set", "batch.documents=8", "--set", "batch.micro_batch_tokens=64"]
FAULT = "fault=missing-division"


@pytest.fixture
def twinstep(tmp_path):
    def run(*arguments):
        path = tmp_path / "written.json"
        words = list(map(str, [PROGRAM, *arguments, "--json", path]))
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        assert done.returncode in (0, 1), done.stdout + done.stderr
        return json.loads(path.read_text())

    return run


def test_a_run_that_passes(twinstep, report):
    result = twinstep("run", SCENARIO, *SMALL, "--min-time", 0)
    [run] = result["scenarios"]
    page = report(result)
    assert page.text().startswith("✓ PASS 1 passed")
    assert " ".join(page.sections) == "verdicts errors losses speed phases memory packs origin"

    comparisons = [each for step in run["steps"] for each in step["comparisons"]]
    closest = max(each["error"] / each["allowed"] for each in comparisons if each["allowed"])
    assert f"{run['setup']} {wording.factor(closest)} step" in page.text("verdicts")
    low, high = (wording.factor(run["speed"][end]) for end in ("low", "high"))
    assert f"[{low}, {high}]" in page.text("verdicts")
    assert f"fill {wording.percent(run['packs']['fill'])}" in page.text("packs")
    assert " ".join(result["machine"]["processor"].split()) in page.text("origin")
    assert result["command"] in page.text("origin")


def test_a_run_that_fails(twinstep, report):
    result = twinstep("run", ROOT / "scenarios/bugs/missing-division.toml", "--set", FAULT)
    divergence = result["scenarios"][0]["first_divergence"]
    page = report(result)
    assert page.text().startswith("✕ FAIL 1 failed")
    assert f"step 1, stage gradient, tensor {divergence['tensor']}" in page.text("verdicts")
    assert "equals the number of micro-batches" in page.text("verdicts")
    assert "The curves differ by at most" in page.text("losses")


def test_a_bug_beside_its_fix(twinstep, report):
    result = twinstep("repro", "missing-division")
    page = report(result)
    assert page.text().startswith("✓ PASS 1 reproduced")
    assert "Fixed ✓ pass" in page.text("bugs")
    assert "Broken step 1, stage gradient" in page.text("bugs")
    assert wording.percent(result["scenarios"][0]["repro"]["loss_gap"]) in page.text("bugs")


def test_a_watched_run(report, tmp_path):
    code = """import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1, 9):
    model(torch.randn(3, 4) / (step != 7)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()"""
    words = [PROGRAM, "watch", "--out", tmp_path / "watched", "--", sys.executable, "-c", code]
    assert subprocess.run(words, check=False).returncode == 1
    page = report(json.loads((tmp_path / "watched" / "result.json").read_text()))
    assert "not-finite: the loss is not finite" in page.text("verdicts")
    [chart] = [each for each in page.figures if each.stem.startswith("watch")]
    drawn = chart.read_text(encoding="utf-8")
    assert ">7: not-finite<" in drawn
    assert ">judged step: pass<" in drawn


@pytest.mark.long
def test_a_benchmark(twinstep, report):
    result = twinstep("bench", SCENARIO, *SMALL, "--rounds", 2)
    [ladder] = [each for each in report(result).figures if each.stem.startswith("ladder")]
    drawn = ladder.read_text(encoding="utf-8")
    trainers = result["scenarios"][0]["bench"]["trainers"]
    assert len(trainers) > 2
    for trainer in trainers:
        assert f">{trainer['name']}<" in drawn
        assert f">{wording.factor(trainer['ceiling_fraction'])}<" in drawn


def test_the_results_of_every_release(report):
    stored = sorted(ROOT.glob("harness/testing/released/*/result.json"))
    assert stored
    for path in stored:
        page = report(json.loads(path.read_text()))
        assert page.text().startswith("✓ PASS 1 passed")
        assert {"errors", "losses", "speed", "origin"} <= set(page.sections)
