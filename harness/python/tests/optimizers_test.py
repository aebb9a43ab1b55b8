"""The reference's optimizers against other libraries', on seeded gradients."""

from functools import partial

import pytest
import torch
import transformers

import twinstep

optim = torch.optim


def eight_bit(library):
    def make(tensors, **settings):
        return __import__(f"{library}.optim").optim.AdamW8bit(tensors, **settings)

    return make


def stochastic(tensors, **settings):
    from torchao.optim import _AdamW

    return _AdamW(tensors, bf16_stochastic_round=True, **settings)


OPTIMIZERS = {
    "sgd": optim.SGD,
    "sgd with dampening": partial(optim.SGD, momentum=0.9, dampening=0.3),
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True),
    "adam with L2": optim.Adam,
    "muon": optim.Muon,
    "muon, other settings": partial(
        optim.Muon, nesterov=False, ns_steps=3, adjust_lr_fn="match_rms_adamw"
    ),
    "adafactor": optim.Adafactor,
    "adafactor, other settings": partial(optim.Adafactor, beta2_decay=-0.5, eps=(1e-4, 0.5), d=2),
    "transformers' adafactor": partial(
        transformers.Adafactor, scale_parameter=False, relative_step=False
    ),
    "bitsandbytes": eight_bit("bitsandbytes"),
    "torchao": eight_bit("torchao"),
}


def record(trace, make, lr=0.02, dtype=torch.float32, real_rate=1):
    """The optimizer steps at `real_rate` times the rate that it shows."""
    torch.manual_seed(0)
    shapes = [(128, 48), (24, 40)] + [(33,), (3, 5, 7)] * (
        getattr(make, "func", make) is not optim.Muon
    )
    model = torch.nn.ParameterList((0.02 * torch.randn(each)).to(dtype) for each in shapes)
    optimizer = make(list(model), lr=lr, weight_decay=0.1)
    before = []
    optimizer.register_step_pre_hook(
        lambda *_: before.append([each.detach().double() for each in model])
    )

    def change_the_rate(*_):
        for each, old in zip(model, before.pop(), strict=True):
            each.data.copy_(old + real_rate * (each.double() - old))

    optimizer.register_step_post_hook(change_the_rate)
    with (
        twinstep.Recorder(model, optimizer, trace, steps=5, replace=True),
        torch.compiler.set_stance("force_eager"),
    ):
        for _ in range(5):
            for each in model:
                each.grad = torch.randn_like(each) * torch.rand(each.shape[-1]).to(dtype)
            optimizer.step()
    return twinstep.check(trace, require="update")


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_passes_and_a_step_of_another_length_fails(trace, name):
    result = record(trace, OPTIMIZERS[name])
    assert result["verdict"] == "pass", result["first_divergence"] or result["reason"]
    resolution = result["resolution"]["update"]
    assert resolution < (0.15 if "muon" in name else 0.01)  # Muon iterates in bf16
    assert record(trace, OPTIMIZERS[name], real_rate=1 + resolution)["verdict"] == "fail"


@pytest.mark.mostly_long
@pytest.mark.parametrize("make", [optim.AdamW, partial(optim.AdamW, fused=True), stochastic])
@pytest.mark.parametrize(
    ("real_rate", "verdict"), [(1, "pass"), (0, "fail"), (-1, "fail"), (2, "fail")]
)
def test_weights_in_bf16_at_an_ordinary_rate(trace, make, real_rate, verdict):
    result = record(trace, make, 1e-4, torch.bfloat16, real_rate)
    assert result["verdict"] == verdict
