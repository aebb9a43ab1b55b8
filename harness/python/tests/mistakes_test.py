"""The warnings of recording/mistakes/, each beside its nearest neighbour that is meant."""

import copy
from functools import partial

import pytest
import torch
from small_loop import check_loop, expect, outside
from subjects import VOCABULARY, make_model
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from unattended import check_function

import twinstep


def causes_of(result):
    return [each["cause"] for each in expect(result, "pass")["warnings"]]


def regression(loss, batches=None):
    """`loss` takes the outputs [6, 3], and targets from 0 to 1 of that shape."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.randn(3, 6, 8) if batches is None else batches:
        loss(model(x), x[:, :3].softmax(-1)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.mostly_long
@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("cause", "mistaken", "meant"),
    [
        (
            "wrong-loss-input",
            lambda y, t: functional.cross_entropy(y.softmax(-1), t.argmax(-1)),
            lambda y, t: functional.cross_entropy(y.log_softmax(-1), t.argmax(-1)),
        ),
        (
            "wrong-loss-input",
            lambda y, t: functional.nll_loss(y.softmax(-1), t.argmax(-1)),
            lambda y, t: functional.nll_loss(y.softmax(-1).log(), t.argmax(-1)),
        ),
        (
            "wrong-loss-input",
            lambda y, t: functional.binary_cross_entropy_with_logits(y.sigmoid(), t),
            lambda y, t: functional.binary_cross_entropy(y.sigmoid(), t),
        ),
        (
            "wrong-loss-input",
            lambda y, t: functional.binary_cross_entropy_with_logits(y, 2 * t.round() - 1),
            lambda y, t: functional.binary_cross_entropy_with_logits(y, t.round()),
        ),
        (
            "wrong-loss-input",
            lambda y, t: functional.kl_div(y.softmax(-1), t, reduction="batchmean"),
            lambda y, t: functional.kl_div(y.log_softmax(-1), t, reduction="batchmean"),
        ),
        (
            "batch-broadcast",
            lambda y, t: functional.mse_loss(y[:, :1], t[:, 0]),
            lambda y, t: functional.mse_loss(y[:, 0], t[:, 0]),
        ),
        (
            "batch-broadcast",
            lambda y, t: ((y - t).square().mean(-1) * t[:, :1]).mean(),
            lambda y, t: ((y - t).square() * t[:, :1]).mean(),
        ),
        (
            "batch-broadcast",
            lambda y, t: (y[:, :1] - t[:, 0]).abs().mean(),
            lambda y, t: (y[:, :1] - y[:, 0] - t[:, :1] + t[:, 0]).abs().mean(),
        ),
    ],
)
def test_a_loss_that_is_legal_and_not_meant(cause, mistaken, meant):
    assert causes_of(check_function(partial(regression, mistaken))) == [cause]
    assert causes_of(check_function(partial(regression, meant))) == []


class Stream(IterableDataset):
    def __init__(self, is_split):
        self.is_split = is_split

    def __iter__(self):
        generator = torch.Generator().manual_seed(get_worker_info().id * self.is_split)
        return iter(torch.randn(4, 6, 8, generator=generator))


@pytest.mark.long
@pytest.mark.parametrize(("is_split", "causes"), [(False, ["examples-repeat"]), (True, [])])
def test_workers_that_repeat_each_other(is_split, causes):
    batches = DataLoader(Stream(is_split), batch_size=None, num_workers=2)
    assert causes_of(check_function(partial(regression, functional.mse_loss, batches))) == causes


def language(steps, divisor=None):
    """Each step lists its micro-batches, as numbers of documents."""
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    documents = torch.randint(3, VOCABULARY, (12, 1, 10))
    for step in steps:
        for ids in documents[step]:
            (model(input_ids=ids, labels=ids).loss / (divisor or len(step))).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("steps", "divisor", "causes"),
    [
        ([[0, 1], [0, 1], [2, 3]], None, ["examples-repeat"]),
        ([[0, 1], [0, 1], [0, 1]], None, []),
        ([[0], [1, 2, 3], [4, 5, 6]], 3, ["short-step"]),
        ([[0, 1, 2], [3, 4, 5], [6, 7]], 3, ["short-step"]),
        ([[0, 1, 2], [3, 4, 5], [6, 7]], None, []),
    ],
)
def test_steps_that_repeat_or_are_short(steps, divisor, causes):
    assert causes_of(check_function(partial(language, steps, divisor))) == causes


@pytest.mark.parametrize(("label", "causes"), [(7, ["placeholder-targets"]), (-100, [])])
def test_targets_that_stand_for_an_image(label, causes):
    def loss(model, ids):
        ids = ids.index_fill(1, torch.arange(2, 5), 7)
        return model(input_ids=ids, labels=ids.masked_fill(ids == 7, label)).loss

    def with_images(model):
        model.config.image_token_id = 7
        return model

    result = check_loop(loss, lambda: with_images(make_model()), parts=1)
    assert causes_of(result) == causes


def policy_loss(model, ids, temperature):
    logits = model(input_ids=ids).logits[:, 2:-1] / temperature
    chosen = logits.log_softmax(-1).gather(-1, ids[:, 3:, None])[..., 0]
    return (chosen * torch.linspace(-1, 1, len(ids))[:, None]).mean()


def rollouts(scorer=1.0, is_stale=False, dtype=None, **sampling):
    model = make_model(initializer_range=0.2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sampler = copy.deepcopy(model) if is_stale else model
    for prompts in torch.randint(3, VOCABULARY, (3, 4, 3)):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            settings = {"top_k": 0, "eos_token_id": None, "max_new_tokens": 6} | sampling
            ids = sampler.generate(prompts, do_sample=True, **settings)
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = policy_loss(model, ids, scorer)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("how", "causes"),
    [
        ({"temperature": 0.7}, ["sampler-temperature"]),
        ({"temperature": 0.7, "scorer": 0.7}, []),
        ({"dtype": torch.bfloat16}, []),
        ({"top_p": 0.8}, ["sampler-truncation"]),
        ({"is_stale": True}, ["sampler-stale-weights"]),
    ],
)
def test_a_sampler_against_its_scorer(how, causes):
    assert causes_of(check_function(partial(rollouts, **how))) == causes


@pytest.mark.mostly_long
@pytest.mark.parametrize(("temperature", "causes"), [(0.5, ["sampler-temperature"]), (1, [])])
def test_an_outside_engine_against_its_scorer(temperature, causes, trace):
    model = make_model(initializer_range=0.2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with twinstep.Recorder(model, optimizer, trace, steps=2) as recorder:
        for ids in torch.randint(3, VOCABULARY, (2, 4, 9)):
            with torch.no_grad():
                logits = model(input_ids=ids).logits[:, 2:-1] / temperature
            told = logits.log_softmax(-1).gather(-1, ids[:, 3:, None])[..., 0]
            for row, log_probs in zip(ids, told, strict=True):
                recorder.add_rollout(row, log_probs)
            policy_loss(model, ids, 1).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert causes_of(twinstep.check(trace)) == causes


def test_an_accepted_warning_is_said_and_does_not_fail_a_strict_check():
    squashed = outside(lambda logits, ids: functional.cross_entropy(logits.softmax(-1), ids))
    expect(check_loop(squashed, given={"strict": True}), "fail", "--strict")
    given = {"strict": True, "accept": ["wrong-loss-input"]}
    result = check_loop(squashed, given=given)
    assert causes_of(result) == []
    assert any("accepted" in each and "[wrong-loss-input]" in each for each in result["notices"])
