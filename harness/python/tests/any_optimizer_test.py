"""Optimizers that Twinstep has no formula for, updates by hand, and master weights."""

from functools import partial

import loop_optimizers
import pytest
import torch
from any_loss_test import cause_of, network
from forked import check_by_base
from small_loop import expect
from torch import nn, optim
from unattended import check_function


def loss_of(model):
    return model(torch.randn(8, 6).to(model[0].weight.dtype)).float().square().mean()


def check_optimizer(make, length=1, **given):
    """A hook makes each step `length` times as long."""

    def train():
        torch.manual_seed(0)
        model = network()
        optimizer, before = make(model.parameters()), []
        optimizer.register_step_pre_hook(
            lambda *_: before.append([each.detach().clone() for each in model.parameters()])
        )

        def stretch(*_):
            for each, old in zip(model.parameters(), before.pop(), strict=True):
                each.data.lerp_(old, 1 - length)

        optimizer.register_step_post_hook(stretch)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            return loss

        for _ in range(5):
            optimizer.step(torch.enable_grad()(closure))

    return check_function(train, **given)


class OwnAdamW(optim.Optimizer):
    def __init__(self, parameters, ahead=0, decays=True, corrects=True):
        defaults = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
        super().__init__(parameters, defaults)
        self.count, self.decays, self.corrects = ahead, decays, corrects

    @torch.no_grad()
    def step(self, closure):
        closure()
        self.count += 1
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            m = state["first"] = 0.9 * state.get("first", 0) + 0.1 * each.grad
            v = state["second"] = 0.99 * state.get("second", 0) + 0.01 * each.grad**2
            if self.corrects:
                m, v = m / (1 - 0.9**self.count), v / (1 - 0.99**self.count)
            each -= 0.01 * (m / (v.sqrt() + 1e-8) + 0.1 * self.decays * each)


class Langevin(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure):
        closure()
        for each in self.param_groups[0]["params"]:
            each -= 0.1 * each.grad / each.grad.norm() + 0.01 * torch.randn_like(each)


OPTIMIZERS = {
    **{name: getattr(optim, name) for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam")},
    **{name: getattr(optim, name) for name in ("RAdam", "RMSprop", "Rprop")},
    "LBFGS": partial(optim.LBFGS, lr=0.1, max_iter=3),
    "amsgrad": partial(optim.AdamW, amsgrad=True),
    "no bias correction": partial(OwnAdamW, corrects=False),
    "draws": Langevin,
}


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_is_taken_as_written_and_a_longer_step_fails(name):
    result = expect(check_optimizer(OPTIMIZERS[name]), "pass")
    assert result["oracle"]["optimizer"] == "own"
    assert result["resolution"]["update"] < 0.01
    expect(check_optimizer(OPTIMIZERS[name], 1.02), "fail", "1.02 times as long")


def test_a_known_algorithm_with_a_wrong_count_or_setting_fails():
    assert expect(check_optimizer(OwnAdamW), "pass")["oracle"]["optimizer"] == "reference"
    result = expect(check_optimizer(partial(OwnAdamW, ahead=1)), "fail", "that of update 3")
    assert cause_of(result) == "wrong-update-count"
    result = expect(check_optimizer(partial(OwnAdamW, decays=False)), "fail", "no weight decay")
    assert cause_of(result) == "wrong-setting"


def test_moments_under_unknown_names_leave_a_later_start_to_the_replay():
    result = expect(check_optimizer(OwnAdamW, skip=2), "pass")
    assert result["oracle"]["optimizer"] == "own"
    expect(check_optimizer(OwnAdamW, 1.02, skip=2), "fail", "1.02 times as long")


class Droppable(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, inputs, drops):
        return self.second(inputs if drops else self.first(inputs).tanh())


def start_late(make, overflows, dropped):
    """Some steps overflow, and the first `dropped` leave out the first layer."""
    torch.manual_seed(0)
    model = Droppable()
    optimizers, scaler = make(model), torch.amp.GradScaler("cpu", init_scale=4)
    for step in range(8):
        model.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(8, 6), step < dropped).float().square().mean()
        scaler.scale(loss).backward()
        for each in optimizers:
            scaler.step(each)
        scaler.update(2.0**40 if step + 1 in overflows else 256.0)


def lazy_adamw(model, fault=""):
    optimizer = loop_optimizers.OwnAdamW(model.parameters(), 0.01)
    optimizer.fault = fault
    return [optimizer]


def known_and_other(model):
    return [optim.AdamW(model.first.parameters()), optim.RMSprop(model.second.parameters())]


@pytest.mark.parametrize(
    ("make", "overflows", "dropped"),
    [(lazy_adamw, (), 2), (lazy_adamw, (2,), 3), (known_and_other, (2,), 0)],
)
def test_a_later_start_needs_no_moments_that_do_not_exist(make, overflows, dropped):
    expect(check_function(partial(start_late, make, overflows, dropped), skip=2), "pass")


def test_a_tensor_that_starts_late_is_judged_by_the_formula():
    train = partial(start_late, partial(lazy_adamw, fault="ignored-decay"), (), 2)
    assert cause_of(expect(check_function(train, skip=2), "fail")) == "wrong-setting"


def by_hand(update, zeroes=True):
    torch.manual_seed(0)
    model = network()
    for _ in range(5):
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        with torch.no_grad():
            for each in model.parameters():
                update(each)
        if zeroes:
            model.zero_grad()


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    "update",
    [
        lambda each: each.data.add_(each.grad, alpha=-0.5),
        lambda each: setattr(each, "data", each.data - 0.01 * each.grad.sign()),
    ],
)
def test_an_update_by_hand(update):
    result = expect(check_function(partial(by_hand, update), skip=1), "pass")
    assert result["oracle"]["optimizer"] == "own"
    expect(check_function(partial(by_hand, update, zeroes=False)), "fail", "gradient")


def with_masters(flat, copies_back=True, scale=128):
    torch.manual_seed(0)
    model = network().bfloat16()
    tensors = list(model.parameters())

    def widened(each):
        parts = [one.detach().float() for one in each]
        return [torch.cat([one.flatten() for one in parts])] if flat else parts

    masters = widened(tensors)
    optimizer = optim.AdamW(masters, lr=0.01)
    for _ in range(4):
        (loss_of(model) * 128).backward()
        for master, gradient in zip(masters, widened(t.grad for t in tensors), strict=True):
            master.grad = gradient / scale
        optimizer.step()
        model.zero_grad()
        pieces = masters[0].split([each.numel() for each in tensors]) if flat else masters
        for each, piece in zip(tensors * copies_back, pieces, strict=False):
            each.data.copy_(piece.view_as(each))


@pytest.mark.mostly_long
@pytest.mark.parametrize("flat", [False, True])
def test_master_weights_of_the_scripts_own(flat):
    result = expect(check_function(partial(with_masters, flat)), "pass")
    assert result["oracle"]["optimizer"] == "reference"
    expect(check_function(partial(with_masters, flat, False)), "fail", "not the master weights")
    expect(check_function(partial(with_masters, flat, scale=100)), "fail", "gradient")


def descend(by_hand, parts=1, rate=0.1, divides="gradient"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = None if by_hand else torch.optim.SGD(model.parameters(), rate)
    for _ in range(4):
        model.zero_grad()
        for _ in range(parts):
            model(torch.randn(8 // parts, 6)).square().mean().backward()
        for each in model.parameters() if divides == "gradient" else ():
            each.grad /= parts
        for each in model.parameters() if by_hand else optimizer.step() or ():
            each.data -= rate / (parts if divides == "update" else 1) * each.grad


@pytest.mark.long
@pytest.mark.parametrize("by_hand", [(True, True), (True, False), (False, True)], ids=str)
def test_either_script_may_update_by_hand(by_hand):
    head, base = (partial(descend, each) for each in by_hand)
    expect(check_by_base(partial(head, 2), base, runs=2), "pass")
    expect(check_by_base(partial(head, 2, 0.101), base, runs=2), "fail", "update")
    expect(check_by_base(partial(head, 2, divides=""), base, runs=2), "fail")


@pytest.mark.long
def test_a_division_within_an_update_by_hand_fails_nothing():
    head = partial(descend, True, 2, divides="update")
    expect(check_by_base(head, partial(descend, False), runs=2), "incomplete", "by hand")
