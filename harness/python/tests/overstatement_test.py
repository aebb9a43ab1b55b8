"""A pass means that we looked, and a failure that the trainer is wrong."""

import json
import os
import random
import resource
import subprocess
import sys
from functools import partial

import numpy
import planted_faults
import pytest
import torch
import transformers
from commands import TRAINERS
from forked import check_by_base
from planted_faults import KINDS, Fault
from small_loop import expect
from torch import nn
from torch.nn import functional
from unattended import check_function

import twinstep
from twinstep.replay.model import PlainRunner
from twinstep.replay.pristine import _without_initialisation
from twinstep.support.borrowing import borrowed

SEED = os.environ.get("TWINSTEP_SEED", "tests")


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 11))


def next_token_loss(model, text):
    return functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])


def train(model, loss=next_token_loss, batch=lambda: torch.randint(11, (4, 9)), optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(4):
        loss(model, batch()).backward()
        optimizer.step()
        optimizer.zero_grad()


# What the oracle's own runs leave behind.


def test_a_borrowed_model_keeps_nothing_of_the_run():
    model = small_model()
    model.seen = seen = ["before"]
    with borrowed(model):
        model[0].register_forward_hook(lambda *_: seen.append("hook"))
        model.has_hook = True
        model(torch.tensor([1]))
    model(torch.tensor([1]))
    assert model.seen is seen
    assert seen == ["before"]
    assert not hasattr(model, "has_hook")


def test_a_pristine_model_skips_no_draw_that_a_truncated_normal_waits_for():
    garbage = 9.0
    with _without_initialisation():
        redrawn = torch.full((9,), garbage).normal_()
        skipped = nn.init.normal_(nn.Parameter(torch.full((9,), garbage)))
    assert (redrawn != garbage).all()
    assert (skipped == garbage).all()


def caption_images(factor):
    """It reads an inner hidden state of its vision tower, which transformers gets by hooks."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            image_size=8, patch_size=4, num_hidden_layers=2, **sizes
        ),
        text_config=transformers.LlamaConfig(vocab_size=12, num_hidden_layers=1, **sizes),
        image_token_index=11,
    )
    model = transformers.LlavaForConditionalGeneration(config).train()
    model.model.vision_tower.requires_grad_(False)
    model.model.multi_modal_projector.linear_1.weight.register_hook(lambda each: each * factor)

    def loss(model, text):
        ids = functional.pad(text, (4, 0), value=11)
        labels, images = ids.masked_fill(ids == 11, -100), torch.randn(4, 3, 8, 8)
        return model(input_ids=ids, pixel_values=images, labels=labels).loss

    train(model, loss)


def test_a_vision_models_tensors_are_all_decided():
    result = expect(check_function(partial(caption_images, 1), steps=1), "pass")
    assert result["resolution"]["gradient"] < 1e-4
    assert not [each for each in result["not_checked"] if "/" in each]
    wrong = check_function(partial(caption_images, 1.01), steps=1)
    expect(wrong, "fail", "multi_modal_projector.linear_1.weight")


# What is too little for a pass.


def step_matrices_seldom(sign=1, record=lambda *_: None):
    model = small_model()
    matrices = [model[0].weight, model[1].weight]
    often, seldom = torch.optim.SGD([model[1].bias], 0.1), torch.optim.SGD(matrices, 0.1)
    record(model, [often, seldom])
    for step, text in enumerate(torch.randint(11, (5, 4, 9)), 1):
        next_token_loss(model, text).backward()
        for each in matrices * (step % 4 == 0):
            each.grad *= sign
        for each in [often, seldom] if step % 4 == 0 else [often]:
            each.step()
            each.zero_grad()


def test_tensors_that_were_not_looked_at_leave_no_pass():
    result = expect(
        check_function(step_matrices_seldom), "incomplete", "no optimizer stepped 0.weight"
    )
    assert result["resolution"]["update"] is None
    assert "--steps" in result["reason"]


def test_nor_do_they_in_a_trace_that_requires_nothing(trace):
    step_matrices_seldom(record=partial(twinstep.Recorder, folder=trace))
    expect(twinstep.check(trace), "incomplete", "no optimizer stepped 0.weight")


@pytest.mark.parametrize(("steps", "verdict"), [(3, "incomplete"), (4, "fail")])
def test_a_base_decides_them_once_they_are_stepped(steps, verdict):
    head = partial(step_matrices_seldom, -1)
    expect(check_by_base(head, step_matrices_seldom, runs=2, steps=steps), verdict)


def test_an_update_that_mostly_rounds_away_is_no_pass():
    model = small_model()
    groups = [{"params": [model[0].weight], "lr": 3e-8}, {"params": model[1].parameters()}]
    optimizer = partial(torch.optim.Adam, groups, 1e-7)
    result = check_function(lambda: train(model, optimizer=optimizer()), steps=1)
    expect(result, "incomplete", "raise the rate, or record later steps")


def test_no_sentence_calls_an_unchecked_gradient_right():
    def penalised(model, text):
        loss = model(text).square().mean()
        return loss + torch.autograd.grad(loss, model[1].weight, create_graph=True)[0].norm()

    def loop():
        model = small_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.register_step_post_hook(lambda *_: model[1].bias.data.add_(1))
        train(model, penalised, optimizer=optimizer)

    result = expect(check_function(loop, steps=1), "fail", "update")
    assert "gradient" in result["not_checked"]
    assert "right" not in json.dumps(result["first_divergence"])


# A larger fault never passes where a smaller one fails.


@pytest.mark.mostly_long
@pytest.mark.parametrize("size", [0, 0.1, 0.5, 2])
def test_a_fault_on_a_small_branch_fails_at_any_size(size):
    result = planted_faults.check(Fault("forward"), size)
    expect(result, "fail", "blocks.0.act") if size else expect(result, "pass")


def move_the_scale_into_the_activation(model):
    block = model.blocks[1]
    block.act.forward, block.scale = lambda x, scale=block.scale: scale * x.tanh(), 1


@pytest.mark.parametrize("size", [0, 0.1, 3])
def test_work_that_is_shared_in_another_way_excuses_no_fault_beside_it(size):
    result = planted_faults.check(Fault("forward"), size, change=move_the_scale_into_the_activation)
    expect(result, "fail", "blocks.0.act") if size else expect(result, "pass")
    assert any("within blocks.1, modules share their work" in each for each in result["notices"])


@pytest.mark.mostly_long
@pytest.mark.parametrize("size", [0.013, 0.0004, 0.19, 2])
def test_a_multiple_of_the_mean_passes_at_any_size_unless_a_weighting_is_declared(size):
    expect(planted_faults.check(Fault("loss"), size, weighting=None), "pass")


def assert_failures_last(fault, sizes):
    verdicts = [planted_faults.check(fault, size)["verdict"] for size in sorted(sizes)]
    first = verdicts.index("fail") if "fail" in verdicts else len(verdicts)
    assert set(verdicts[first:]) == {"fail"}, (fault, sorted(sizes), verdicts)


def growing_sizes(seed, powers):
    """With the sign -1, sizes 1 and 2 give a zero and a flipped sign."""
    rng = random.Random(seed)
    return [1, 2, *(10 ** (power + rng.random()) for power in powers)]


@pytest.mark.parametrize("kind", KINDS)
def test_once_a_size_fails_every_larger_one_does(kind):
    sizes = growing_sizes(f"{SEED}/{kind}", [-2, -1, 9])
    assert_failures_last(planted_faults.draw(SEED, kind), sizes)


@pytest.mark.long
@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_once_a_size_fails_every_larger_one_does_in_many_places(kind, index):
    seed = f"{SEED}/{index}"
    fault = planted_faults.draw(seed, kind)
    expect(planted_faults.check(fault, 0), "pass")
    sizes = growing_sizes(f"{seed}/{kind}", [-4, -3, -2, -2, -1, -1, 0, 1, 3, 6, 11])
    assert_failures_last(fault, [0.01, 0.5, *sizes])


# Base's runs.

DRAWS = {
    "python": lambda: random.randrange(2**31),
    "numpy": lambda: int(numpy.random.randint(2**31)),
    "pytorch": lambda: int(torch.randint(2**31, ())),
    "system": lambda: random.SystemRandom().randrange(2**31),
}


def unseeded(source, factor=1, hidden=False):
    """If `hidden`, only the targets are drawn so, and the model's inputs are the same."""
    data = torch.Generator().manual_seed(DRAWS[source]())

    def loss(model, text):
        inputs = torch.arange(8).expand(64, -1) if hidden else text[:, :-1]
        return factor * functional.cross_entropy(model(inputs).mT, text[:, 1:])

    train(small_model(), loss, partial(torch.randint, 11, (64, 9), generator=data))


@pytest.mark.parametrize("source", ["python", "numpy", "pytorch"])
def test_base_draws_what_head_drew_without_a_seed(source):
    script = partial(unseeded, source)
    result = expect(check_by_base(script, script, runs=2, steps=1), "pass")
    assert result["resolution"]["gradient"] < 1e-4


def test_so_a_small_factor_fails():
    head, base = partial(unseeded, "python", 1.05), partial(unseeded, "python")
    expect(check_by_base(head, base, runs=2, steps=1), "fail", "1.050 times too large")


@pytest.mark.parametrize(("hidden", "words"), [(False, "other data"), (True, "base's loss is")])
def test_runs_that_saw_other_data_are_no_noise(hidden, words):
    head, base = (partial(unseeded, "system", each, hidden) for each in (1.05, 1))
    expect(check_by_base(head, base, runs=4, steps=2), "incomplete", words)


@pytest.mark.long
@pytest.mark.parametrize("seed", ["", "torch.manual_seed(0)"])
def test_base_gets_heads_data_whatever_was_drawn_before_it(seed, check, script):
    command = script(f"{seed}\ntorch.rand(len(sys.argv))\ntrain(3)")
    _, result, _ = check("--steps", 1, "--base", f"{sys.executable} train.py", *command, "more")
    expect(result, "pass")


def lose_in_fp64(what):
    def spoil(tensor):
        return tensor * torch.nan if tensor.dtype == torch.float64 else tensor

    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if what == "gradient":
        model[1].bias.register_hook(spoil)
    else:
        bias = model[1].bias
        optimizer.register_step_post_hook(lambda *_: bias.data.copy_(spoil(bias.data)))
    train(model, optimizer=optimizer)


@pytest.mark.parametrize("what", ["gradient", "update"])
def test_a_truth_that_is_not_finite_is_not_heads_fault(what):
    script = partial(lose_in_fp64, what)
    result = expect(check_by_base(script, script, runs=2, steps=2), "incomplete", "not finite")
    assert list(result["why_not_checked"]).count(what) == 1


# Dropout that is written by hand.


class Drop(torch.autograd.Function):
    @staticmethod
    def forward(context, x, rate, fault):
        context.rate, context.fault = rate, fault
        draw = torch.rand_like if fault != "unrepeatable" else fresh_draws
        context.mask = (draw(x) >= rate) / (1 - rate) if rate else torch.ones_like(x)
        if fault == "rate in the code":
            return functional.dropout(x, 0.2)
        return x * context.mask

    @staticmethod
    def backward(context, d_out):
        mask, rate = context.mask, context.rate
        if context.fault == "draws again":
            mask = (torch.rand_like(mask) >= rate) / (1 - rate)
        return d_out * (mask > 0 if context.fault == "no scale" else mask), None, None


def fresh_draws(like):
    return torch.rand(like.shape, generator=torch.Generator().manual_seed(DRAWS["system"]()))


class Dropping(nn.Module):
    def __init__(self, fault, skips):
        super().__init__()
        self.fault, self.skips = fault, skips
        self.dropout = 0.0 if fault == "rate in the code" else 0.25

    def forward(self, x):
        return x if self.skips and not self.dropout else Drop.apply(x, self.dropout, self.fault)


def with_dropout(fault, skips=False):
    train(small_model().insert(1, Dropping(fault, skips)))


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("fault", "skips", "verdict"),
    [
        ("", False, "pass"),
        ("no scale", False, "fail"),
        ("no scale", True, "fail"),
        ("draws again", False, "fail"),
        ("rate in the code", False, "fail"),
        ("unrepeatable", False, "pass"),
    ],
)
def test_a_hand_written_dropout_is_checked_with_its_rate_on(fault, skips, verdict):
    result = check_function(partial(with_dropout, fault, skips), steps=2)
    expect(result, verdict, "" if verdict == "pass" else "Drop")


def test_also_against_a_base():
    head, base = partial(with_dropout, "no scale"), partial(with_dropout, "")
    expect(check_by_base(head, base, runs=2, steps=1), "fail", "is 0.75 times what it should be")


# Memory.


def test_a_recorder_that_runs_out_of_memory_says_what_it_needs(monkeypatch):
    monkeypatch.setattr(PlainRunner, "run", lambda *_: torch.empty(2**55))
    result = check_function(lambda: train(small_model()))
    expect(result, "error", "GB for its 187 trained parameters")
    assert "Allocator" not in result["reason"]


def test_a_judge_that_runs_out_of_memory_says_what_it_needs(trace):
    model = nn.Linear(2000, 2000)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with twinstep.Recorder(model, optimizer, trace, steps=1):
        functional.cross_entropy(model(torch.randn(2, 2000)), torch.arange(2)).backward()
        optimizer.step()

    def check_within(limit):
        return subprocess.run(
            [os.environ["TWINSTEP_PROGRAM"], "check", trace],
            preexec_fn=partial(resource.setrlimit, resource.RLIMIT_DATA, (limit, limit)),
            capture_output=True,
            text=True,
            check=False,
        )

    done = check_within(200_000_000)
    assert done.returncode == 4, done.stdout
    assert "out of memory: judging a step needs about" in done.stderr
    assert "`ulimit -d` allows 0.2 GB" in done.stderr
    needed = float(done.stderr.partition("needs about ")[2].split()[0])
    assert check_within(int(needed * 1e9)).returncode == 0


@pytest.mark.long
@pytest.mark.skipif(not TRAINERS.exists(), reason="there is no folder of shared trainers")
@pytest.mark.parametrize(
    ("words", "verdict", "place"),
    [
        (["vision_model_gradient_scaled.py"], "pass", ""),
        (["vision_model_gradient_scaled.py", "--broken"], "fail", "layers.0.mlp.down_proj.weight"),
        (["small_branch.py", "1"], "pass", ""),
        *((["small_branch.py", each], "fail", "act") for each in ("1.1", "1.5", "3")),
    ],
)
def test_the_shared_trainers(words, verdict, place, check):
    file, *arguments = words
    flags = ["--reference", f"{TRAINERS / file}:Net"] * (file == "small_branch.py")
    _, result, _ = check(*flags, "--", sys.executable, TRAINERS / file, *arguments)
    expect(result, verdict, place)
    assert flags or verdict == "fail" or not [each for each in result["not_checked"] if "/" in each]
