"""What fails with no oracle (docs/reference/causes.md)."""

from functools import partial

import pytest
import torch
from forked import check_by_base
from small_loop import check_loop, expect, outside, shifted
from subjects import VOCABULARY, make_documents, make_model, packed, train
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from unattended import check_function, check_sampled

PREFIX = 4


class Mixer(nn.Module):
    """`seen` gives the weights [query, key] with which a position takes the others."""

    def __init__(self, seen):
        super().__init__()
        self.linear, self.seen = nn.Linear(8, 8), seen

    def forward(self, x):
        query, key = torch.arange(x.shape[1])[:, None], torch.arange(x.shape[1])
        return x + self.seen(query, key).to(x) @ self.linear(x).tanh() / 4


class Decoder(nn.Module):
    def __init__(self, second, first_target=0):
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.blocks = nn.Sequential(Mixer(torch.ge), second)
        self.first_target = first_target

    def forward(self, ids, targets):
        logits = self.head(self.blocks(self.tokens(ids)))
        targets = targets.masked_fill(torch.arange(ids.shape[1]) < self.first_target, -100)
        return logits, functional.cross_entropy(logits.mT, targets)


class Across(nn.Module):
    def __init__(self, dimension):
        super().__init__()
        self.dimension = dimension

    def forward(self, x):
        return x - x.mean(self.dimension, keepdim=True) / 2


class ByTransform(nn.Module):
    """A causal convolution, in which the later tokens cancel only to within rounding."""

    def forward(self, x):
        length = x.shape[1]
        kernel = torch.fft.rfft(0.5 ** torch.arange(length).to(x), 2 * length)[:, None]
        return torch.fft.irfft(torch.fft.rfft(x, 2 * length, 1) * kernel, dim=1)[:, :length]


def failure_of(result, cause):
    found = expect(result, "fail")["first_divergence"]
    assert found["cause"] == cause, found
    return found


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (partial(Mixer, lambda query, key: query + 1 >= key), "sees-future"),
        (partial(Mixer, lambda query, key: (query >= key) + 1e-4), "sees-future"),
        (partial(Across, 1), "sees-future"),
        (partial(Across, 0), "crosses-documents"),
    ],
)
def test_a_leak_fails_and_is_placed(second, cause):
    found = failure_of(check_loop(shifted, lambda: Decoder(second())), cause)
    assert found["module"] == "blocks.1"
    assert "laws_test.py:" in found["where"]


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    "build",
    [
        lambda: Decoder(Mixer(lambda query, key: (query >= key) | (key < PREFIX)), PREFIX - 1),
        lambda: Decoder(Mixer(torch.ge)),
        lambda: Decoder(ByTransform()),
    ],
)
def test_a_prefix_may_see_both_ways_and_rounding_is_no_leak(build):
    assert not expect(check_loop(shifted, build), "pass")["warnings"]


def test_a_masked_language_model_may_see_both_ways():
    def masked(model, ids):
        hidden = torch.arange(ids.shape[1]) % 3 == 0
        return model(ids.masked_fill(hidden, 0), ids.masked_fill(~hidden, -100))[1]

    expect(check_loop(masked, lambda: Decoder(Across(1))), "pass")


@pytest.mark.long
@pytest.mark.parametrize("check", [check_function, check_sampled])
def test_a_stock_model_that_its_twin_agrees_with_still_may_not_see_its_targets(check):
    def run():
        model = make_model("gemma3_text", head_dim=8, use_bidirectional_attention=True)
        train(model, torch.optim.AdamW(model.parameters()), make_documents())

    assert "self_attn" in failure_of(check(run), "sees-future")["module"]


@pytest.mark.long
def test_a_stock_model_that_does_not_shift_its_labels_needs_them_shifted():
    def build():
        sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2}
        return make_model("bart", decoder_ffn_dim=16, dropout=0.0, **sizes)

    assert "does not shift" in failure_of(check_loop(build=build), "sees-future")["hint"]
    result = check_loop(
        lambda model, ids: model(ids[:, :-1], labels=ids[:, 1:].clone()).loss, build
    )
    assert "wrong-labels" not in str(expect(result, "pass")["warnings"])


@pytest.mark.long
def test_documents_that_see_each_other_fail_unless_that_is_accepted():
    def run():
        model = make_model("gpt2", n_embd=32, n_layer=2, n_head=4)
        collate = lambda batch: packed(batch) | {"use_cache": True}  # noqa: E731
        train(model, torch.optim.AdamW(model.parameters()), make_documents(), collate=collate)

    failure_of(check_function(run), "crosses-documents")
    expect(check_function(run, accept=["crosses-documents"]), "pass")


def train_with_norm(recomputes=False, calls=1, momentum=0.1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, momentum=momentum), nn.Linear(6, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.randint(-8, 9, (3, 8, 4)) / 4:
        for _ in range(calls - 1):
            with torch.no_grad():
                model(x)
        y = checkpoint(model, x, use_reentrant=False) if recomputes else model(x)
        functional.mse_loss(y, x[:, :1]).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_recomputation_changes_no_buffer():
    found = failure_of(check_function(partial(train_with_norm, True)), "buffer-updated-twice")
    assert (found["module"], found["tensor"]) == ("1", "1.running_mean")
    expect(check_function(partial(train_with_norm, True, momentum=0)), "pass")


@pytest.mark.long
def test_buffers_are_compared_with_a_bases():
    expect(check_by_base(train_with_norm, train_with_norm), "pass")
    result = check_by_base(partial(train_with_norm, calls=2), train_with_norm)
    assert "running_" in failure_of(result, "buffers-differ")["tensor"]


class Root(nn.Module):
    def __init__(self, of_second_example):
        super().__init__()
        self.of_second_example = of_second_example

    def forward(self, x):
        squares = x.square() * torch.tensor([1, self.of_second_example, 1])[:, None, None]
        return x + squares.sqrt()


@pytest.mark.mostly_long
@pytest.mark.parametrize(("factor", "direction"), [(-1, "forward"), (0, "backward")])
def test_a_nan_is_traced_to_its_first_module_and_example(factor, direction):
    found = failure_of(check_loop(shifted, lambda: Decoder(Root(factor))), "not-finite")
    assert (found["module"], found["direction"]) == ("blocks.1", direction)
    assert "example 1" in found["hint"]


def test_a_nan_of_the_loss_is_not_blamed_on_the_model():
    result = check_loop(outside(lambda logits, _: logits.sqrt().mean()))
    found = failure_of(result, "not-finite")
    assert found["module"] is None
    assert "the model's outputs are finite" in found["hint"]
