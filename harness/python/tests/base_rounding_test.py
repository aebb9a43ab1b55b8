"""`check --base` where two correct scripts round differently."""

from functools import partial

import pytest
import torch
from forked import check_by_base
from torch import nn
from unattended import describe


class SignWithDecay(torch.optim.Optimizer):
    def __init__(self, weights, decayed):
        super().__init__(weights, {"lr": 0.01})
        self.decayed = decayed

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.sub_(self.decayed(each.grad, each).sign(), alpha=0.01)


def with_decay(way, cancels):
    torch.manual_seed(0)
    model = nn.Linear(64, 1, bias=False)
    decayed = {
        "fused": lambda g, w: g.add(w, alpha=0.375),
        "apart": lambda g, w: g + 0.375 * w,
        "last flipped": lambda g, w: (g + 0.375 * w) * torch.tensor([*[1] * 63, -1]),
    }
    optimizer = SignWithDecay(model.parameters(), decayed[way])
    for step in range(3):
        gradient = torch.randn(1, 64)
        if cancels:
            gradient[0, step] = -0.375 * model.weight.detach()[0, step]
        model(gradient).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.mostly_long
@pytest.mark.parametrize(("way", "cancels"), [("apart", True), ("last flipped", False)])
def test_only_a_sign_that_is_up_to_rounding_may_go_either_way(way, cancels):
    result = check_by_base(*(partial(with_decay, each, cancels) for each in (way, "fused")))
    assert result["verdict"] in (("pass", "incomplete") if cancels else ("fail",)), describe(result)


def with_adams_decay(dtype, decay=0.01, fused=False):
    torch.manual_seed(0)
    layers = nn.Linear(32, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 10)
    model = nn.Sequential(*layers).to(dtype)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, weight_decay=decay, fused=fused)
    for _ in range(3):
        logits = model(torch.randn(64, 32).to(dtype)).float()
        nn.functional.cross_entropy(logits, torch.randint(10, (64,))).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.long
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("decay", "verdict"), [(0.01, "pass"), (0.012, "fail")])
def test_a_decay_that_is_added_to_a_bf16_gradient(decay, verdict, fused):
    head = partial(with_adams_decay, torch.bfloat16, decay)
    result = check_by_base(head, partial(with_adams_decay, torch.float32, fused=fused))
    assert result["verdict"] == verdict, describe(result)


def with_layer_norm(narrow=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", 256, enabled=narrow == torch.float16)
    for _ in range(3):
        with torch.autocast("cpu", narrow, enabled=narrow is not None):
            outputs = model(torch.randn(512, 8))
        scaler.scale((outputs.float() - 1).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.long
@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_a_layer_norm_may_sum_its_gradient_in_16_bits(narrow):
    result = check_by_base(partial(with_layer_norm, narrow), with_layer_norm)
    assert result["verdict"] in ("pass", "incomplete"), describe(result)
