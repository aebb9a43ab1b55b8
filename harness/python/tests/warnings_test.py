"""What is legal, yet very likely a mistake."""

from functools import partial

import pytest
import torch
from own_models import SmallGPT
from small_loop import check_loop, expect, own_loss, shifted
from subjects import VOCABULARY, make_model
from torch import nn
from torch.nn import functional


def untied():
    model = make_model(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def with_a_spare():
    model = SmallGPT(VOCABULARY)
    model.spare = nn.Parameter(torch.ones(3))
    return model


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("loop", "tensor", "words"),
    [
        (
            {"after": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1)},
            None,
            "which does nothing",
        ),
        ({"before": lambda _: nn.utils.clip_grad_norm_([], 0.1)}, None, "no parameter"),
        ({"after": lambda model: model.eval()}, None, "trains in eval mode"),
        (
            {"build": partial(SmallGPT, VOCABULARY), "loss": lambda model, ids: model(ids, ids)[1]},
            None,
            "were not shifted",
        ),
        ({"build": untied}, "lm_head.weight", "the config ties it"),
        ({"build": with_a_spare, "loss": shifted}, "spare", "got no gradient"),
        (
            {"loss": lambda model, ids: functional.cross_entropy(model(ids).logits.mT, ids)},
            None,
            "were not shifted",
        ),
    ],
)
def test_warnings(loop, tensor, words):
    (warning,) = expect(check_loop(**loop), "pass")["warnings"]
    assert warning["tensor"] == tensor
    assert words in warning["message"]
    expect(check_loop(**loop, given={"strict": True}), "fail", "--strict")


def test_a_gradient_that_underflows_in_fp16_is_warned_of():
    def faint():
        model = make_model()
        model.model.layers[0].mlp.down_proj.weight.data *= 1e-5
        return model

    result = expect(check_loop(torch.autocast("cpu", torch.float16)(own_loss), faint), "pass")
    assert any(
        "underflowed" in each["message"] and "layers.0" in each["tensor"]
        for each in result["warnings"]
    )
