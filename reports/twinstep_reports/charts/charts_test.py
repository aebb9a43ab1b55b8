"""What is drawn, read back from the axes."""

import math

import pytest

from ..history import series_of
from ..testing.samples import comparison, failing, passing, result, speed, step
from .allowance import errors_chart
from .canvas import label, report_style
from .losses import losses_chart
from .ratio_scale import RatioScale
from .resources import memory_chart, packs_chart, phases_chart
from .speed import ladder_chart, speedups_chart
from .timeline import history_chart


@pytest.fixture(autouse=True)
def style():
    with report_style():
        yield


@pytest.fixture
def scenario(read):
    return lambda fields: read(result(fields))[0].scenarios[0]


def points(axes, name):
    [line] = [each for each in axes.lines if each.get_label() == name]
    return line.get_xydata().tolist()


def rows(axes):
    return [each.get_text() for each in axes.get_yticklabels()]


def test_errors_are_the_worst_by_step_and_by_tensor(scenario):
    exact = comparison("data", None, 0, 0)
    steps = [
        step(1, exact, comparison("gradient", "a", 0.01), comparison("gradient", "b", 0.1)),
        step(2, exact, comparison("gradient", "a", 200, 2), comparison("gradient", "b", 0.01)),
    ]
    chart = errors_chart(scenario(passing(steps=steps)))
    by_step, by_tensor = chart.figure.axes
    assert points(by_step, "gradient") == [[1, -1], [2, 2]]  # as powers of ten
    assert rows(by_tensor) == ["a", "b"]
    assert by_tensor.lines[0].get_xydata().tolist() == [[2, 0], [-1, 1]]
    assert chart.caption == (
        "Closest: step 2, stage gradient, tensor a, at 100 times its allowance. "
        "Exact, and not drawn: data."
    )


def test_of_hundreds_of_tensors_the_worst_are_drawn(scenario):
    tensors = [comparison("update", f"t{index}", index / 1000) for index in range(300)]
    chart = errors_chart(scenario(passing(steps=[step(1, *tensors)])))
    assert rows(chart.figure.axes[1]) == [f"t{index}" for index in range(299, 285, -1)]
    assert "The worst 14 of 300 tensors" in chart.caption


def test_a_divergence_that_no_step_holds_is_drawn(scenario):
    race = {"step": 2, **comparison("state", None, 1, 0)}
    axes = errors_chart(scenario(passing(verdict="fail", first_divergence=race))).figure.axes[0]
    assert points(axes, "first divergence") == [[2, axes.get_yticks()[-1]]]
    assert rows(axes)[-1] == "∞"


def test_the_scale_keeps_order_from_zero_to_infinity():
    ratios = [0, 0.5, 1, 1.5, 1e300, math.inf]
    positions = list(map(RatioScale(ratios).position, ratios))
    assert positions == sorted(set(positions))
    assert (positions[2], math.isfinite(positions[0] + positions[-1])) == (0, True)


def test_both_losses_are_drawn_by_step_and_by_flops(scenario):
    steps = [step(1, loss=5), step(2, loss=None), step(3, loss=4.2)]
    chart = losses_chart(scenario(passing(steps=steps, reference={"losses": [5, None, 4]})))
    by_step, by_flops = chart.figure.axes
    assert points(by_step, "reference") == [[1, 5], [3, 4]]
    assert points(by_flops, "optimized") == [[1000, 5], [3000, 4.2]]
    assert chart.caption == "The curves differ by at most 5%."


def test_a_failing_run_gets_the_judges_loss_and_a_mark_for_nan(scenario):
    steps = [step(1, comparison("loss", None, "nan"), loss="nan")]
    axes = losses_chart(scenario(failing(steps=steps))).figure.axes[0]
    assert points(axes, "reference, from the same weights") == [[1, 5]]
    assert [x for x, _ in points(axes, "optimized: not finite")] == [1]


def test_a_speedup_is_drawn_with_its_interval(scenario):
    axes = speedups_chart([scenario(passing(speed=speed(4, 3, 5)))]).figure.axes[0]
    assert [list(each.get_xdata()) for each in axes.lines[:2]] == [[3, 5], [4]]


def test_the_ladder_stands_against_the_ceiling(scenario):
    trainers = [
        {"name": "reference", "kind": "reference", "ceiling_fraction": 0.25},
        {"name": "+ packing", "kind": "ladder", "ceiling_fraction": 0.75},
    ]
    axes = ladder_chart(scenario(passing(bench={"trainers": trainers}))).figure.axes[0]
    assert rows(axes) == ["reference", "+ packing"]
    assert [bar.get_width() for bar in axes.patches] == [0.25, 0.75]
    assert points(axes, "the ceiling")[0][0] == 1


def test_a_peer_stands_against_the_scenario(scenario):
    both = {**speed(4, 3, 5), "against_scenario": speed(0.5, 0.4, 0.6)}
    trainers = [{"name": kind, "kind": kind, **both} for kind in ("ladder", "peer")]
    axes = ladder_chart(scenario(passing(bench={"trainers": trainers}))).figure.axes[0]
    rung, peer = rows(axes.child_axes[0])
    assert rung.endswith("[3.00, 5.00] the reference")
    assert peer.endswith("[0.40, 0.60] the scenario")


def test_phases_are_shares_of_the_step(scenario):
    chart = phases_chart(scenario(passing(speed={"phase_seconds": {"forward": 1, "backward": 3}})))
    assert [bar.get_width() for bar in chart.figure.axes[0].patches] == [25, 75]
    assert chart.caption == "Where the 4 s of a step go."


def test_measured_memory_stands_on_its_own_stage(scenario):
    memory = {"state_bytes_per_rank": [61, 59], "predicted_state_bytes_by_stage": [80, 60, 50, 40]}
    axes = memory_chart(scenario(passing(memory=memory))).figure.axes[0]
    assert [bar.get_height() for bar in axes.patches] == [80, 60, 50, 40]
    assert [(round(x), y) for x, y in points(axes, "measured, on each rank")] == [(1, 61), (1, 59)]


def test_padding_lies_on_the_real_tokens(scenario):
    run = scenario(passing(packs={"capacity": 100, "tokens": [90, 50], "padding": [0, 20]}))
    chart = packs_chart(run, run.packs)
    bars = [(bar.get_y(), bar.get_height()) for bar in chart.figure.axes[0].patches]
    assert bars == [(0, 90), (0, 50), (90, 0), (50, 20)]
    assert chart.caption == "Real tokens fill 70% of the first 2 micro-batches, and padding 10%."


def test_a_change_is_marked_between_its_commits_in_its_own_panel(read):
    runs = [passing(), passing(), passing(speed=speed(2, 1.9, 2.1))]
    [series] = series_of(read(*(result(run, day=day) for day, run in enumerate(runs, 1))))
    marks = [
        [x for line in axes.lines if line.get_linestyle() == "--" for x in line.get_xdata()[:1]]
        for axes in history_chart(series).figure.axes
    ]
    assert marks == [[], [1.5], [], []]


def test_labels_are_one_short_line_in_glyphs_that_exist():
    assert label("é\n模") == r"é\n\u6a21"
    assert label("model.layers.10.mlp.weight", 15) == "model.l….weight"
