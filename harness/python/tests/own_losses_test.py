"""Losses that the judge does not know, and the oracles that then decide."""

import copy
from functools import partial

import pytest
import torch
import transformers
from own_models import SmallGPT
from small_loop import check_loop, expect, outside, own_loss, shifted
from subjects import VOCABULARY, make_model
from torch.nn import functional
from unattended import check_function


def focal(logits, targets):
    losses = functional.cross_entropy(logits, targets, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def under_autocast(loss):
    return torch.autocast("cpu", torch.bfloat16)(loss)


UNKNOWN_LOSSES = {
    "focal": outside(focal),
    "focal in bf16": under_autocast(outside(focal)),
    "temperature": outside(lambda x, y: functional.cross_entropy(x / 2, y)),
    "squares": outside(lambda x, _: x.square().mean()),
    "entropy bonus": outside(
        lambda x, y: (
            functional.cross_entropy(x, y)
            + 0.01 * (x.softmax(-1) * x.log_softmax(-1)).sum(-1).mean()
        )
    ),
    "perplexity": lambda model, ids: own_loss(model, ids).exp(),
    "penalty on weights": lambda model, ids: (
        own_loss(model, ids) + 1e-4 * model.lm_head.weight.square().sum()
    ),
    "hidden states": lambda model, ids: (
        (out := model(ids, labels=ids, output_hidden_states=True)).loss
        + out.hidden_states[1].square().mean()
    ),
}


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", UNKNOWN_LOSSES)
def test_a_loss_that_is_not_known_is_taken_as_written(name):
    result = expect(check_loop(UNKNOWN_LOSSES[name]), "pass")
    assert result["oracle"]["objective"] == "own"
    assert result["resolution"]["gradient"] < (0.1 if "bf16" in name else 1e-3)


@pytest.mark.parametrize(
    ("loss", "oracle"),
    [
        (functional.cross_entropy, "reference"),
        (partial(functional.cross_entropy, weight=torch.linspace(0.1, 3, 4)), "own"),
        (lambda x, y: (functional.cross_entropy(x, y, reduction="none") * y / 2).mean(), "own"),
    ],
    ids=["plain", "class weights", "example weights"],
)
def test_on_learnt_data_only_the_operators_tell_what_the_loss_is(loss, oracle):
    def train():
        model = torch.nn.Linear(4, 4, bias=False)
        model.weight.data = 14 * torch.eye(4)  # so 1 - p is 2.5e-6
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            loss(model(torch.eye(4)), torch.arange(4)).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert expect(check_function(train), "pass")["oracle"]["objective"] == oracle


@pytest.mark.long
@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (
            outside(partial(functional.cross_entropy, weight=torch.linspace(0.5, 2, VOCABULARY))),
            "mean-of-means",
        ),
        (lambda model, ids: own_loss(model, ids) * (0.5 + int(ids[0, 0]) / 50), "unequal-weights"),
    ],
    ids=["class weights", "a factor for each micro-batch"],
)
def test_a_term_whose_weight_depends_on_its_micro_batch_fails(loss, cause):
    assert expect(check_loop(loss), "fail")["first_divergence"]["cause"] == cause
    expect(check_loop(loss, parts=1), "pass")


def with_a_wrong_backward(model=None):
    model = model or make_model()
    norm = model.norm if isinstance(model, SmallGPT) else model.model.norm
    norm.register_forward_hook(lambda _, __, out: 1.01 * out - 0.01 * out.detach())
    return model


def test_a_wrong_backward_fails_under_any_loss():
    expect(check_loop(outside(focal), with_a_wrong_backward), "fail", "gradient")


@pytest.mark.long
def test_a_loss_of_ones_own_decides_it(tmp_path):
    file = tmp_path / "losses.py"
    file.write_text(
        "def focal(logits, targets):\n"
        "    losses = -logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]\n"
        "    return (1 - (-losses).exp()) ** 2 * losses\n"
    )
    given = {"loss": f"{file}:focal"}
    result = expect(check_loop(outside(focal), given=given), "pass")
    assert result["oracle"] == {"model": "pristine", "objective": "base", "optimizer": "reference"}
    expect(check_loop(outside(focal), divisor=1, given=given), "fail", "2.000 times too large")
    expect(check_loop(given=given), "fail")


def test_a_plain_module_finds_a_fault_inside_ones_own(tmp_path):
    file = tmp_path / "plain.py"
    file.write_text(
        f"from own_models import SmallGPT\ndef build():\n    return SmallGPT({VOCABULARY})\n"
    )
    check = partial(check_loop, shifted, given={"reference": f"{file}:build"})
    assert expect(check(partial(SmallGPT, VOCABULARY)), "pass")["oracle"]["model"] == "base"
    expect(check(lambda: with_a_wrong_backward(SmallGPT(VOCABULARY))), "fail", "gradient")


def test_a_patch_of_the_library_does_not_reach_the_pristine_model(monkeypatch):
    mlp = transformers.models.gpt_neox.modeling_gpt_neox.GPTNeoXMLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: 1.01 * forward(self, x))
    expect(check_loop(build=partial(make_model, "gpt_neox")), "fail", "gradient")


def dpo_by_hand(swap_reference=False, own_reference=False):
    frozen = copy.deepcopy(make_model(initializer_range=0.1)).requires_grad_(False)

    def log_probs(model, ids):
        return model(ids).logits[:, 3:-1].log_softmax(-1).gather(2, ids[:, 4:, None]).sum((1, 2))

    def loss(model, chosen):
        rejected = torch.cat([chosen[:, :4], chosen[:, 4:].flip(1)], 1)
        with torch.no_grad():
            reference = model if own_reference else frozen
            before = log_probs(reference, chosen) - log_probs(reference, rejected)
        margin = log_probs(model, chosen) - log_probs(model, rejected)
        return -functional.logsigmoid(
            0.3 * (margin + before if swap_reference else margin - before)
        ).mean()

    return loss


@pytest.mark.long
def test_dpo_written_by_hand():
    assert "DPO with beta 0.3" in expect(check_loop(dpo_by_hand()), "pass")["setup"]
    expect(check_loop(dpo_by_hand(), divisor=1), "fail", "2.000 times too large")
    assert check_loop(dpo_by_hand(swap_reference=True))["oracle"]["objective"] == "own"
    assert (
        "shares the weights"
        in check_loop(dpo_by_hand(own_reference=True))["warnings"][0]["message"]
    )


@pytest.mark.long
def test_dpo_with_an_accepted_mean_of_means_keeps_its_divisor_checked():
    def train(divisor):
        model, loss = make_model(), dpo_by_hand()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            for pairs in (1, 3):
                (loss(model, torch.randint(3, VOCABULARY, (pairs, 10))) / divisor).backward()
            optimizer.step()
            optimizer.zero_grad()

    def cause(result):
        return expect(result, "fail")["first_divergence"]["cause"]

    check_accepting = partial(check_function, accept=["mean-of-means"])
    assert cause(check_function(partial(train, 2))) == "mean-of-means"
    assert "DPO" in expect(check_accepting(partial(train, 2)), "pass")["setup"]
    assert cause(check_accepting(partial(train, 1))) == "not-divided"


@pytest.mark.long
@pytest.mark.parametrize(("use_cache", "verdict"), [(False, "pass"), (True, "fail")])
def test_a_leak_between_packed_documents_of_a_mixture(use_cache, verdict):
    def loss(model, ids):
        positions = torch.arange(10).repeat(3, 1) % 5
        labels = ids.masked_fill(positions == 0, -100)
        return model(ids, position_ids=positions, labels=labels, use_cache=use_cache).loss

    sizes = {"num_local_experts": 4, "num_key_value_heads": 2}
    expect(check_loop(loss, partial(make_model, "mixtral", **sizes)), verdict)
