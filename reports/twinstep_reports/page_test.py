"""The page as a whole."""

import sys
from xml.etree import ElementTree

import pytest

from . import sections
from .testing.browser import CHROMIUM, chromium_tab
from .testing.samples import (
    HOSTILE,
    HOSTILE_SHOWN,
    MACHINE,
    comparison,
    everything_named,
    failing,
    passing,
    result,
    speed,
    step,
)


def svg_texts(path):
    return [each.text for each in ElementTree.parse(path).iterfind(".//{*}text")]


def bare(name, **fields):
    """Without what would draw a figure."""
    return {"name": name, "verdict": "pass", **fields}


def test_a_failure_comes_first_with_its_place_hint_and_command(report):
    page = report(result(bare("good"), failing("bad")))
    assert page.text().startswith("✕ FAIL 1 failed, 1 passed")
    verdicts = page.text("verdicts")
    assert verdicts.index("bad") < verdicts.index("good")
    assert (
        "step 1, stage gradient, tensor head values: error 500, allowed 1 (500 times the "
        "allowance) That is 10,000% of the true value. 4.000 times too large twinstep run bad.toml"
    ) in verdicts


def test_a_wrong_module_is_drawn_in_the_models_order(report):
    def of_module(name, direction, error):
        return comparison("gradient", None, error) | {
            "module": name,
            "direction": direction,
            "size": 100,
        }

    wrong = of_module("layers.1.norm", "backward", 25) | {
        "tokens": "at 3 of 9 tokens",
        "next": "read it",
    }
    names = ["embed", "layers.0.norm", "layers.1.norm", "head"]
    every = [of_module(each, "forward", 0.2) for each in names]
    every += [of_module("head", "backward", 0.1), wrong]
    scenario = bare(
        "own",
        verdict="fail",
        steps=[{"step": 1, "comparisons": every}],
        first_divergence=wrong | {"step": 1},
    )
    scenario["tested"] = {"model": "Tiny", "commit": "abc123", "versions": {"torch": "2.14"}}
    page = report(result(scenario))
    for words in (
        "backward of layers.1.norm",
        "25% of the true value",
        "at 3 of 9",
        "Try next: read it",
    ):
        assert words in page.text("verdicts")
    assert all(each in page.text("origin") for each in ("Tiny", "abc123", "2.14"))
    [figure] = [each for each in page.figures if each.name.startswith("modules")]
    assert [each for each in svg_texts(figure) if each in names] == names


def test_an_error_without_scenarios_gives_its_reason(report):
    stopped = {"format": "twinstep-result/1", "verdict": "error", "scenarios": []}
    page = report(stopped | {"reason": "the disk is full"})
    assert page.text().startswith("! ERROR 1 could not finish")
    assert "the disk is full" in page.text("verdicts")
    assert page.figures == []


def test_the_fields_of_the_contract_are_enough(report):
    fields = {"memory": {"state_bytes_per_rank": [161e6]}, "speed": speed(4.1, 3.8, 4.3)}
    scenarios = [bare("a", first_divergence=None, not_checked=["data"], **fields)]
    page = report({"format": "twinstep-result/1", "verdict": "pass", "scenarios": scenarios})
    assert page.sections == ["verdicts", "speed", "memory", "origin"]
    assert "[3.80, 4.30] 2,400" in page.text("verdicts")
    assert "Not checked: data." in page.text("verdicts")
    assert "at most 161 MB" in page.text("memory")


def test_a_pass_that_judged_nothing_says_so(report):
    assert "1 ran unjudged" in report(result(bare("a", finished=True))).text()


def test_numbers_at_the_extremes_are_drawn(report):
    huge = sys.float_info.max
    wrong = comparison("gradient", "w", huge, 0)
    steps = [step(index, comparison("loss", None, 0), loss=-1e308) for index in range(1, 1000)]
    scenario = failing(
        first_divergence={"step": 1000, **wrong},
        steps=[*steps, step(1000, wrong, comparison("update", "w", 1e-320, None), loss="inf")],
        reference={"losses": ["nan", None, huge, 0]},
        speed={"speedup": 1e30, "low": 0, "high": "inf", "phase_seconds": {"a": 0, "b": None}},
        memory={"state_bytes_per_rank": [0], "predicted_state_bytes_by_stage": [1, None, 3, 4]},
        packs={"capacity": 0, "tokens": []},
        bench={"trainers": [{"name": "a", "kind": "peer", "ceiling_fraction": "nan"}]},
    )
    page = report(result(scenario))
    assert page.sections == ["verdicts", "errors", "losses", "speed", "ladder", "memory", "origin"]
    assert "∞ step 1000, gradient" in page.text("verdicts")
    assert "A loss is not finite." in page.text("losses")


def test_of_200_scenarios_the_failing_and_the_closest_are_drawn(report, monkeypatch):
    monkeypatch.setattr(sections, "MOST_FIGURES", 4)
    few = {"memory": None, "speed": None}
    passes = [passing(f"p{index}", closest=index / 200, **few) for index in range(195)]
    failures = [failing(f"f{index}", error=10 + index) for index in range(5)]
    page = report(result(*passes, *failures))
    drawn = [each.stem for each in page.figures if each.stem.startswith("errors")]
    assert drawn == ["errors-every-scenario", "errors-f2", "errors-f3", "errors-f4", "errors-p194"]
    assert "Left out: f1, f0, p193, p192 and 192 more, of which 2 did not pass." in page.text(
        "errors"
    )
    assert page.text("verdicts").count("✓ passed") == 195


def test_of_many_speedups_the_slowest_are_drawn(report):
    scenarios = [bare(f"s{index}", speed=speed(100 - index, 1, 200)) for index in range(30)]
    page = report(result(*scenarios))
    assert [text for text in svg_texts(page.figures[0]) if text[1:].isdigit()] == [
        f"s{index}" for index in range(29, 5, -1)
    ]
    assert "Drawn: 24 of 30 scenarios" in page.text("speed")


def test_two_machines_share_no_figure(report):
    scenario = bare("a", speed=speed(4, 3, 5))
    page = report(result(scenario), result(scenario, day=2, machine={**MACHINE, "cores": 64}))
    assert [each.stem for each in page.figures] == ["speed-speed-ups-2", "speed-speed-ups"]
    assert "another machine (cores: 64, not 2)" in page.text("history")


def test_the_history_names_the_commits_around_a_change(report):
    later = result(bare("a", speed=speed(2, 1, 2.5)), day=2, libraries={"libtorch": "2.15"})
    history = report(later, result(bare("a", speed=speed(4, 3, 5)))).text("history")
    assert "a commit1 commit2 speed slower" in history
    assert "Also new there: libtorch: 2.15, not 2.14" in history


def test_a_gate_shows_its_answer_and_what_else_changed(report):
    gate = {"answer": "slower", "time_ratio": 1.2, "low": 1.1, "high": 1.3, "max_slowdown": 0.05}
    gate["changes"] = [{"name": "needed FLOPs", "base": 1000000, "head": 1000001}]
    page = report(result(bare("a", verdict="fail", gate=gate), base={"revision": "main"}))
    assert "against main" in page.text()
    assert "✕ slower a 1.20" in page.text("gate")
    assert "[1.10, 1.30] 5% needed FLOPs: 1,000,000 → 1,000,001" in page.text("gate")
    assert "the limit: 5% slower" in svg_texts(page.figures[0])


def test_names_stay_text_in_figures_and_out_of_paths(report):
    name = "_$x^2$ <b>&/../"
    steps = [step(1, comparison("gradient", name, 0.5), loss=None)]
    [figure] = report(result(bare(name, steps=steps))).figures
    assert figure.name == "errors-x-2-b.svg"
    assert svg_texts(figure).count(name) == 2  # the title, and the tensor's row


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
@pytest.mark.parametrize("image_format", ["png", "svg"])
def test_in_a_browser(report, tmp_path, image_format):
    page = report(*everything_named(HOSTILE), image_format=image_format)
    assert " ".join(page.sections) == (
        "verdicts gate history errors losses speed ladder phases memory packs bugs origin"
    )
    with chromium_tab(tmp_path / "profile") as tab:
        tab.open(page.page)

        def each(selector, expression):
            found = f"[...document.querySelectorAll('{selector}')]"
            return tab.evaluate(f"Promise.all({found}.map(async each => {expression}))")

        widths = each("img", "(await each.decode(), each.naturalWidth)")
        assert len(widths) == len(page.figures)
        assert min(widths) > 500
        fetched = [url for url in tab.requested_urls() if not url.startswith("data:")]
        assert fetched == [page.page.as_uri()]

        assert set(each("bdi", "each.textContent")) == {HOSTILE_SHOWN}
        assert each('script, [onerror], a:not([href^="#"])', "each.outerHTML") == []
        assert tab.evaluate("document.title") == "Twinstep: 1 failed, 1 not reproduced, 1 passed"
        assert all(each("nav a", "document.querySelector(each.hash) !== null"))
        assert each("html", "each.scrollWidth <= each.clientWidth") == [True]
