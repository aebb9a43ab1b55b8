"""A loss on cached outputs, whose gradient is handed to passes that are run again."""

from functools import partial

import pytest
import torch
from any_loss_test import cause_of, network
from small_loop import adamw, expect
from subjects import make_model
from torch import nn
from torch.nn import functional
from unattended import check_function


def on_cached_outputs(chunks=2, restores=True, change=lambda gradient: gradient):
    """The loss sees detached outputs, and its hook computes them again, chunk by chunk."""
    torch.manual_seed(0)
    model = nn.Sequential(network(), nn.Dropout(0.2))
    optimizer = adamw(model.parameters())
    for _ in range(3):
        batches, state = torch.randn(2, 4, 6), torch.get_rng_state()
        with torch.no_grad():
            cached = torch.cat([model(each) for each in batches])
        loss = functional.cross_entropy(cached.requires_grad_() @ cached.T, torch.arange(8))
        loss.backward()

        def recompute(d, batches=batches, cached=cached, state=state):
            if restores:
                torch.set_rng_state(state)
            with torch.enable_grad():
                gradients = change(cached.grad).chunk(2)[:chunks]
                for output, gradient in zip(map(model, batches), gradients, strict=False):
                    (torch.dot(output.flatten(), gradient.flatten()) * d).backward()

        loss = loss.detach().requires_grad_()
        loss.register_hook(recompute)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.long
def test_a_loss_on_cached_outputs():
    expect(check_function(on_cached_outputs), "pass")
    expect(check_function(partial(on_cached_outputs, 1)), "fail", "no backward follows")
    result = check_function(partial(on_cached_outputs, restores=False))
    assert cause_of(result) == "recomputed-differently"


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda gradient: gradient.roll(4, 0), "fail"),  # the chunks change places
        (lambda gradient: gradient.roll(1, 0), "fail"),
        (lambda gradient: gradient.renorm(2, 0, 0.01), "pass"),
        (lambda gradient: gradient - gradient.mean(0), "pass"),
    ],
)
def test_a_cached_gradient_may_be_changed_but_not_go_to_another_row(change, verdict):
    result = check_function(partial(on_cached_outputs, change=change))
    expect(result, verdict, "whose gradient it is handed" * (verdict == "fail"))


class Encoder(nn.Module):
    """As sentence-transformers does, it calls its model's `forward` itself."""

    def __init__(self):
        super().__init__()
        self.inner = make_model().model

    def forward(self, features):
        return self.inner.forward(input_ids=features["ids"]).last_hidden_state.mean(1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("chunks", "shift", "verdict"), [(2, 0, "pass"), (1, 0, "fail"), (2, 1, "fail")]
)
def test_cached_outputs_of_a_wrapped_model(chunks, shift, verdict):
    def train():
        model = Encoder()
        optimizer = adamw(model.parameters())
        for batches in torch.randint(9, (3, 2, 4, 6)):
            with torch.no_grad():
                cached = torch.cat([model({"ids": each}) for each in batches])
            functional.cross_entropy(cached.requires_grad_() @ cached.T, torch.arange(8)).backward()
            gradients = cached.grad.roll(shift, 0).chunk(2)
            for each, gradient in zip(batches[:chunks], gradients, strict=False):
                model({"ids": each}).backward(gradient)
            optimizer.step()
            optimizer.zero_grad()

    expect(check_function(train), verdict)
