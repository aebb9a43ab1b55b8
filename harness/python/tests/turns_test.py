"""Several models that take turns."""

from functools import partial

import pytest
import torch
from any_loss_test import network
from forked import check_by_base
from small_loop import adamw, expect
from torch.nn import functional
from unattended import check_function


def take_turns(zeroes=True, maker_zeroes=True):
    torch.manual_seed(0)
    maker, critic = network(6), network(1)
    for_maker, for_critic = adamw(maker.parameters()), adamw(critic.parameters())
    for _ in range(3):
        if zeroes:
            for_critic.zero_grad()
        functional.softplus(-critic(torch.randn(5, 6))).mean().backward()
        fake = maker(torch.randn(5, 6))
        functional.softplus(critic(fake.detach())).mean().backward()
        for_critic.step()
        if maker_zeroes:
            for_maker.zero_grad()
        functional.softplus(-critic(fake)).mean().backward()
        for_maker.step()


def test_two_models_that_take_turns():
    result = expect(check_function(take_turns), "pass")
    assert not [each for each in result["not_checked"] if "/" in each]
    expect(check_function(partial(take_turns, zeroes=False)), "fail")


def test_a_failure_before_a_models_turn_does_not_call_it_untrained():
    def train():
        maker, critic = network(6), network(1)
        optimizers = adamw(critic.parameters()), adamw(maker.parameters())
        optimizers[0].register_step_post_hook(lambda *_: critic[0].weight.data.mul_(1.1))
        for optimizer in 2 * optimizers:
            optimizer.zero_grad()
            critic(maker(torch.randn(5, 6))).square().mean().backward()
            optimizer.step()

    assert expect(check_function(train), "fail")["warnings"] == []


@pytest.mark.long
@pytest.mark.parametrize("zeroes", [True, False])
def test_the_later_of_two_optimizers_is_followed_into_its_second_update(zeroes):
    result = check_function(partial(take_turns, maker_zeroes=zeroes), may_go_on=True)
    assert len(expect(result, "pass" if zeroes else "fail")["steps"]) == 4


@pytest.mark.long
@pytest.mark.parametrize("fault", ["", "hook", "stale"])
def test_both_models_that_take_turns_by_hand_are_judged(fault):
    def descend(model, loss):
        if fault != "stale" or model is critic:
            model.zero_grad()
        loss.backward()
        for each in model.parameters():
            each.data -= 0.1 * each.grad

    def train():
        for _ in range(3):
            with torch.no_grad():
                fake = maker(torch.randn(5, 6))
            descend(critic, functional.softplus(critic(fake)).mean())
            descend(maker, functional.softplus(-critic(maker(torch.randn(5, 6)))).mean())

    maker, critic = network(6), network(1)
    if fault == "hook":
        maker[0].weight.register_hook(lambda gradient: 1.1 * gradient)
    result = expect(check_function(train, steps=4), "fail" if fault else "pass")
    assert fault or result["warnings"] == []


@pytest.mark.long
def test_a_model_that_joins_an_update_by_hand_later_ends_the_recording():
    def train():
        first, second = network(6), network()
        for models in ([first], [first, second], [first, second]):
            x = torch.randn(4, 6)
            for model in models:
                model.zero_grad()
                x = model(x)
            x.square().mean().backward()
            for each in (one for model in models for one in model.parameters()):
                each.data -= 0.1 * each.grad

    result = expect(check_function(train), "pass")
    assert any("update 2 trains other tensors" in each for each in result["notices"])


def small_gan(scale=1, on_masters=True):
    """`scale` is a wrong factor on the later model's gradient."""

    def descend(model, loss, scale=1):
        model.zero_grad()
        loss.backward()
        for master, each in zip(masters[model], model.parameters(), strict=True):
            master.grad = each.grad.to(master.dtype) * scale
        optimizers[model].step()
        for master, each in zip(masters[model], model.parameters(), strict=True):
            each.data.copy_(master)

    torch.manual_seed(0)
    dtype = torch.bfloat16 if on_masters else torch.float32
    maker, critic = models = [network(width).bfloat16().to(dtype) for width in (6, 1)]
    masters = {
        one: [each.detach().float() if on_masters else each for each in one.parameters()]
        for one in models
    }
    optimizers = {one: adamw(masters[one]) for one in models}
    for noise in torch.randn(3, 5, 6).bfloat16().to(dtype):
        descend(critic, functional.softplus(critic(maker(noise).detach()).float()).mean())
        descend(maker, functional.softplus(-critic(maker(noise)).float()).mean(), scale)


@pytest.mark.long
def test_optimizers_take_turns_on_master_weights():
    result = expect(check_function(small_gan, steps=4), "pass")
    assert len(result["steps"]) == 4
    found = expect(check_function(partial(small_gan, 1.3), steps=4), "fail")
    assert found["first_divergence"]["step"] == 2


@pytest.mark.long
@pytest.mark.parametrize(("scale", "verdict"), [(1, "pass"), (1.3, "fail")])
def test_a_base_judges_turns_on_master_weights(scale, verdict):
    head = partial(small_gan, scale)
    expect(check_by_base(head, partial(small_gan, on_masters=False), steps=4), verdict)
