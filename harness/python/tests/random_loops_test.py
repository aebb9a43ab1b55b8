"""Generated loops: a few fixed draws, and those that were once judged wrongly."""

from dataclasses import replace

import pytest
from random_loops import (
    VARIED_FAULTS,
    draw,
    draw_sampled,
    draw_varied,
    judge,
    known_limit,
    why_wrong,
    with_a_fault,
)
from small_loop import expect
from unattended import describe

HARD_LOOPS = {
    "by hand, with a layer that is dropped": (9001, 31, "pass"),
    "by hand, with inputs that need a gradient": (9001, 130, "pass"),
    "a penalty beside terms that cancel in bf16": (9001, 49, "pass"),
    "master weights behind a checkpoint": (9001, 113, "pass"),
    "a smoothed loss with the plain one's value, by chance": (730519, 101, "pass"),
    "two models that take turns by hand": (402981, 191, "pass"),
    "the same, whose `forward` is called": (918344, 491, "pass"),
    "a factor that is the share of the targets, by chance": (402981, 341, "pass"),
    "masters of weights in two formats": (402981, 356, "pass"),
    "a lost micro-batch of summed elements": (9001, 161, "fail"),
    "a mean of means on detached outputs": (270113, 540, "fail"),
    "ignored betas behind bf16 weights": (270113, 594, "fail"),
    "two like terms, in unequal shares": (270113, 160, "pass"),
    "optimizers that take turns, from a late step": (270113, 333, "pass"),
    "a symmetric loss, divided by two micro-batches after backward": (561207, 92, "pass"),
    "a fused sum that validation takes as a mean": (270113, 464, "incomplete"),  # in its update
    "master weights that are updated by hand, at a low rate": (240956, 7, "incomplete"),
    "Rprop on gradients whose products underflow": (240956, 80, "incomplete"),
    "class weights, on data that is learnt": (954095, 18, "pass"),
    "a wrong count of updates, with layer drop": (954095, 128, "fail"),
    "Adam's decay cancels a gradient of bf16 weights": (603417, 424, "pass"),
    "a lost micro-batch whose outputs are detached": (603417, 538, "fail"),
    "a factor on one tensor of two models that take turns": (271936, 640, "fail"),
    "a second division, beside a penalty that is weighed by its count": (271936, 660, "fail"),
    "a second division of a symmetric loss": (864019, 102, "fail"),
    "a lost micro-batch, with dropout before the head": (615083, 112, "fail"),
}


@pytest.mark.long
@pytest.mark.parametrize("name", HARD_LOOPS)
def test_varied_loops_that_are_hard_to_judge(name):
    seed, index, verdict = HARD_LOOPS[name]
    loop = draw_varied(seed, index)
    expect(judge(with_a_fault(loop) if verdict == "fail" else loop)[0], verdict)


@pytest.mark.long
@pytest.mark.parametrize("index", [121, 493])
def test_a_loss_taken_in_bf16_is_not_failed_once_the_data_is_learnt(index):
    loop = draw(20261229, index)
    assert (loop.precision, loop.loss, loop.skip) == ("bf16-weights", "z-loss", 120)
    result, wrong = judge(loop)
    assert not wrong, f"{wrong}: {describe(result)}"


@pytest.mark.long
def test_a_z_loss_whose_gradient_is_added_in_bf16_is_not_failed():
    loop = draw(123002, 8)
    assert (loop.precision, loop.loss) == ("bf16", "z-loss")
    result, wrong = judge(loop)
    assert not wrong, f"{wrong}: {describe(result)}"


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(("fault", "verdict"), [("loss-backward", "fail"), ("", "pass")])
def test_a_sampled_backward_without_its_smoothing_is_no_plain_loss(precision, fault, verdict):
    loop = draw_sampled(240956, 53, faulty=True)
    assert loop.loss == "fused"
    result = expect(judge(replace(loop, precision=precision, fault=fault, skip=0))[0], verdict)
    assert "sampled" in result


@pytest.mark.long
@pytest.mark.parametrize("index", [1, 35], ids=["a loss summed in bf16", "experts at their clamp"])
def test_sampled_loops_that_are_hard_to_judge(index):
    result, wrong = judge(draw_sampled(177263, index, faulty=False))
    assert not wrong, f"{wrong}: {describe(result)}"
    assert "sampled" in result


@pytest.mark.mostly_long
@pytest.mark.parametrize("index", range(8))
def test_random_loops(index):
    loop = draw("tests", index)
    result, wrong = judge(with_a_fault(loop) if index % 2 else loop)
    assert not wrong, f"{wrong}: {describe(result)}"


def test_random_loops_demand_a_decision_unless_a_habit_prevents_it():
    def wrong(verdict, gradient, update, link_error=None, **habits):
        loop = replace(draw("tests", 6), precision="fp32", optimizer="adam", skip=0, lr=1e-4)
        result = {"verdict": verdict, "resolution": {"gradient": gradient, "update": update}}
        if link_error is not None:
            link = {"module": "gate", "error": link_error, "size": 1}
            result |= {"sampled": {}, "steps": [{"comparisons": [link]}]}
        return why_wrong(replace(loop, **habits), result)

    assert not wrong("pass", 1e-5, 1e-4)
    assert wrong("pass", 0.4, 1e-4)
    assert wrong("pass", 0.4, 1e-4, link_error=1e-7)
    assert not wrong("pass", 0.4, 1e-4, link_error=0.1)
    assert wrong("incomplete", 1e-5, 1e-4)
    assert wrong("incomplete", None, 1e-4, fault="undivided")
    assert not wrong("incomplete", 0.03, None, precision="bf16-weights", model="llama")
    assert wrong("incomplete", None, None, precision="bf16-weights", model="llama")
    assert wrong("incomplete", 1e-5, None)
    assert not wrong("incomplete", 1e-5, None, lr=1e-9)


def test_a_missed_fault_is_excused_only_by_a_limit_that_the_manual_names():
    def is_excused(fault, warned=(), error=1.0, **habits):
        plain = {"optimizer": "adam", "loss": "plain", "weighting": "share", "factor": 1}
        loop = replace(draw("tests", 6), fault=fault, **plain | habits)
        warnings = [{"cause": each} for each in warned]
        result = {"verdict": "pass", "resolution": {"update": 0.01}, "warnings": warnings}
        return bool(known_limit(loop, result, error))

    assert not any(is_excused(each) for kinds in VARIED_FAULTS.values() for each in kinds)
    assert is_excused("uphill", optimizer="hand-sgd")
    assert not is_excused("stale", optimizer="hand-sgd")
    assert is_excused("lost-micro-batch", ["micro-batch-lost"], weighting="sum")
    assert not is_excused("lost-micro-batch", weighting="sum")
    assert not is_excused("lost-micro-batch", ["micro-batch-lost"])
    assert is_excused("ignored-betas", error=0.05)


@pytest.mark.long
def test_a_wrong_factor_may_be_undecided_only_while_a_norm_of_16_bits_stands_still():
    loop, result = draw_sampled(909387, 47, faulty=True), {"verdict": "incomplete"}
    assert known_limit(loop, result, 1)  # its norms are 1.856, 1.851 and 1.840
    assert not known_limit(replace(loop, lr=30 * loop.lr), result, 1)
    assert not known_limit(replace(loop, precision="fp32"), result, 1)
