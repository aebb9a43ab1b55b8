"""Random draws are recorded and replayed, and the script draws what it would without us."""

import random
from functools import partial

import pytest
import torch
from forked import check_by_base
from own_models import SmallGPT
from small_loop import adamw, check_loop, expect
from subjects import VOCABULARY, make_model
from torch import nn
from torch.nn import functional
from unattended import check_function


class Sampler(nn.Module):
    """Draws in every way that a model does, and insists on its dtype."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        assert self.layers[0].weight.dtype == torch.float32
        x = functional.dropout(self.layers[0](x), 0.3)
        x = x + self.layers[1](x).exp() * torch.randn(x.shape, generator=self.generator)
        x = x + self.layers[2](x) * random.choice([1, 2, 3])
        return x + self.layers[3](x) * (torch.rand(len(x), 1) > 0.3)


def sample(losses):
    torch.manual_seed(0)
    random.seed(0)
    model = Sampler()
    optimizer = adamw(model.parameters())
    for _ in range(3):
        (loss := model(torch.randn(8, 6)).square().mean()).backward()
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()


def test_a_model_that_draws_is_decided_and_trains_as_it_would():
    alone, checked = [], []
    sample(alone)
    result = expect(check_function(partial(sample, checked)), "pass")
    assert result["resolution"]["gradient"] < 1e-4
    assert checked == alone


@pytest.mark.mostly_long
@pytest.mark.parametrize(("use_cache", "verdict"), [(True, "fail"), (False, "pass")])
def test_a_leak_between_packed_documents_shows_under_dropout(use_cache, verdict):
    def loss(model, ids):
        positions = torch.arange(10).repeat(3, 1) % 5
        labels = ids.masked_fill(positions == 0, -100)
        return model(ids, position_ids=positions, labels=labels, use_cache=use_cache).loss

    result = expect(check_loop(loss, partial(make_model, attention_dropout=0.3)), verdict)
    assert result["oracle"]["model"] == "pristine"


def with_dropout(parts, divisor=None):
    """The data and its noise come from the generator that the masks come from."""
    torch.manual_seed(0)
    model = SmallGPT(VOCABULARY, dropout=0.2)
    optimizer = adamw(model.parameters())
    for _ in range(3):
        for _ in range(parts):
            ids = torch.randint(VOCABULARY, (4 // parts, 9))
            noise = torch.randn(len(ids), 8, VOCABULARY)
            (functional.mse_loss(model(ids[:, :-1])[0], noise) / (divisor or parts)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.long
def test_base_gets_the_draws_of_a_head_that_splits_the_batch():
    base = partial(with_dropout, 1)
    result = expect(check_by_base(partial(with_dropout, 4), base), "pass")
    assert result["resolution"]["gradient"] < 1e-4
    expect(check_by_base(partial(with_dropout, 4, 3.9), base), "fail", "1.026 times too large")


def with_two_views(parts):
    torch.manual_seed(0)
    model, data = nn.Linear(6, 6), torch.Generator().manual_seed(0)
    optimizer = adamw(model.parameters())
    for batch in torch.randn(3, 8, 6, generator=data):
        for rows in batch.chunk(parts):
            first, second = (model(rows + torch.randn_like(rows)) for _ in range(2))
            ((first - second).square().mean() / parts).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.long
@pytest.mark.parametrize(("parts", "verdict"), [(1, "pass"), (2, "incomplete")])
def test_draws_that_cannot_be_dealt_to_their_examples_fail_nothing(parts, verdict):
    expect(check_by_base(partial(with_two_views, parts), partial(with_two_views, 1)), verdict)
