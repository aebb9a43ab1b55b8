"""Which hand-written functions a sampled step holds against finite differences, and where."""

import pytest
import torch

from twinstep.capture.modules.functions import FunctionCall
from twinstep.replay.modules.loss_kernels import TOKENS, loss_kernels

HIDDEN, HEAD, ONE = torch.arange(600.0).view(3, 100, 2), torch.ones(7, 2), torch.tensor(1.0)
LABELS = torch.zeros(3, 100, dtype=torch.long)


class Kernel:
    def __init__(self, loss):
        self.apply = lambda head, hidden, *_: loss(hidden @ head.T)


def call_of(*rest, gradient=ONE, loss=None):
    kernel = Kernel(loss or (lambda logits: logits.sum(-1) if gradient.dim() else logits.sum()))
    args, tracked = [HEAD, HIDDEN, *rest], {0: True, 1: False}
    return FunctionCall(kernel, None, "", None, args, {}, ONE.device, None, tracked, "", [gradient])


@pytest.mark.parametrize("masked_by", ["labels", "gradient"])
def test_the_tokens_are_those_that_count(masked_by):
    counts = torch.zeros(3, 100, dtype=torch.bool)
    counts[0, 0] = counts[2, 50 : 50 + TOKENS] = True
    if masked_by == "labels":
        call = call_of(LABELS.where(counts, -100))
    else:
        call = call_of(LABELS, gradient=counts.float())

    (kernel,) = loss_kernels([call, call])
    head, hidden, labels = kernel.args
    assert head is HEAD
    assert hidden.equal(HIDDEN[2:, 50 : 50 + TOKENS])
    assert labels.equal(LABELS[:1, :TOKENS])
    assert kernel.cotangents[0].all()
    assert kernel.tracked == {1: False}


@pytest.mark.parametrize("rest", [(), (LABELS.flatten(),), (LABELS, torch.tensor([0, 100, 300]))])
def test_a_call_whose_tokens_cannot_be_told_stays_whole(rest):
    (kernel,) = loss_kernels([call_of(*rest)])
    assert kernel.args[1] is HIDDEN


@pytest.mark.parametrize(
    "loss",
    [lambda logits: logits.view(300, -1).sum(), lambda logits: logits[:, TOKENS:].sum()],
    ids=["raises", "has no slope"],
)
def test_a_kernel_that_shows_nothing_on_few_tokens_stays_whole(loss):
    (kernel,) = loss_kernels([call_of(LABELS, loss=loss)])
    assert kernel.args[1] is HIDDEN


@pytest.mark.parametrize("gradient", [torch.ones_like(HIDDEN), 0 * ONE])
def test_a_layer_or_a_loss_without_weight_is_left_out(gradient):
    assert not loss_kernels([call_of(LABELS, gradient=gradient)])
