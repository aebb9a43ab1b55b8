"""A failure's cause, its line of code and its advice; and `--accept`."""

import inspect
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from small_loop import expect
from subjects import VOCABULARY, make_model
from torch.nn import functional
from unattended import check_function, check_sampled


def train(*faults):
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    if "wrong-scale" in faults:
        model.model.layers[0].mlp.up_proj.weight.register_hook(lambda each: 1.1 * each)
    for _ in range(3):
        batches = [torch.randint(3, VOCABULARY, (2, length)) for length in (6, 14)]
        dropped = "labels-counted-before-shift" not in faults
        count = sum(each[:, dropped:].numel() for each in batches)
        for ids in batches:
            logits = model(input_ids=ids).logits[:, :-1]
            total = functional.cross_entropy(logits.mT, ids[:, 1:], reduction="sum")
            if "mean-of-means" in faults or "not-divided" in faults:
                count = ids[:, dropped:].numel() * (1 if "not-divided" in faults else len(batches))
            (total / count).backward()
            if "wrong-clipping" in faults:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        if "stale-gradient" not in faults:
            optimizer.zero_grad()


def line_with(words):
    lines, first = inspect.getsourcelines(train)
    return first + next(number for number, line in enumerate(lines) if words in line)


@pytest.mark.mostly_long
@pytest.mark.parametrize("check", [check_function, check_sampled])
@pytest.mark.parametrize(
    "cause", ["labels-counted-before-shift", "mean-of-means", "stale-gradient"]
)
def test_an_accepted_cause_is_said_and_hides_no_other(cause, check):
    found = expect(check(partial(train, cause)), "fail")["first_divergence"]
    assert found["cause"] == cause
    assert found["where"].endswith(f"causes_test.py:{line_with('.backward()')}")

    accepted = expect(check(partial(train, cause), accept=[cause]), "pass")
    assert any(each.startswith(f"accepted {cause}") for each in accepted["notices"])

    other = check(partial(train, cause, "wrong-scale"), accept=[cause])
    assert "layers.0.mlp.up_proj" in expect(other, "fail")["first_divergence"]["tensor"]


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("faults", "check"),
    [
        (["labels-counted-before-shift"], check_function),
        (["labels-counted-before-shift", "mean-of-means"], check_function),
        (["labels-counted-before-shift", "mean-of-means"], check_sampled),
        (["not-divided", "mean-of-means"], check_function),
    ],
)
def test_accepting_a_mean_of_means_leaves_the_divisor_checked(faults, check):
    result = check(partial(train, *faults), accept=["mean-of-means"])
    assert expect(result, "fail")["first_divergence"]["cause"] == faults[0]
    both = expect(check(partial(train, *faults), accept=["mean-of-means", faults[0]]), "pass")
    assert both["oracle"]["objective"] == "reference"


@pytest.mark.long
def test_accepting_other_unequal_weights_leaves_a_mean_of_means_a_fault():
    result = check_function(partial(train, "mean-of-means"), accept=["unequal-weights"])
    assert expect(result, "fail")["first_divergence"]["cause"] == "mean-of-means"


@pytest.mark.long
def test_other_unequal_weights_are_no_mean_of_means_where_each_document_has_one_target():
    def run():
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            for rows, share in ((2, 0.8), (3, 0.2)):
                ids = torch.randint(3, VOCABULARY, (rows, 6 + rows))
                labels = functional.pad(ids[:, -1:], (ids.shape[1] - 1, 0), value=-100)
                (share * model(input_ids=ids, labels=labels).loss).backward()
            optimizer.step()
            optimizer.zero_grad()

    result = check_function(run, weighting="token", accept=["mean-of-means"])
    assert expect(result, "fail")["first_divergence"]["cause"] == "unequal-weights"


def test_clipping_between_micro_batches_is_named():
    result = check_function(partial(train, "wrong-clipping"))
    found = expect(result, "fail", "between the micro-batches")["first_divergence"]
    assert found["cause"] == "wrong-clipping"


def test_a_cause_that_would_hide_others_is_accepted_to_no_pass():
    def run():
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for ids in torch.randint(3, VOCABULARY, (3, 2, 8)):
            model(input_ids=ids, labels=ids).loss.backward()
            model.lm_head.weight.grad[0] = torch.nan
            optimizer.step()
            optimizer.zero_grad()

    assert check_function(run, accept=["not-finite"])["verdict"] in ("fail", "incomplete")


def test_advice_names_only_what_this_run_has():
    found = expect(check_function(partial(train, "wrong-scale")), "fail")["first_divergence"]
    assert "one rank" not in found["next"]
    assert "fp32" not in found["next"]


def test_an_unknown_cause_is_bad_input():
    command = [os.environ["TWINSTEP_PROGRAM"], "check", "--accept", "mean-of-mean", "--", "true"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "mean-of-mean is no cause" in done.stderr


def test_a_crashed_module_is_named_with_its_exception(check, tmp_path):
    (tmp_path / "mine.py").write_text("settings = {}\nsettings['rate']\n")
    code, result, _ = check("--", sys.executable, "-m", "mine")
    assert (code, result["name"]) == (4, "mine")
    assert "KeyError at mine.py:2: 'rate'" in result["reason"]
