"""Each module, judged on its own inputs."""

from functools import partial

import pytest
import torch
from forked import check_by_base
from kernels import FAULTS, check, fuse, llama, place_of, train
from subjects import make_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from unattended import check_function, describe

import twinstep

PRECISIONS = ("fp32", "autocast", "bf16")


@pytest.mark.mostly_long
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_right_kernels_pass(precision, own):
    result = check("", precision, own)
    assert result["verdict"] == "pass", describe(result)
    assert result["modules_checked"] >= (6 if own else 40)


@pytest.mark.mostly_long
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("name", "own"),
    [(name, own) for name, each in FAULTS.items() for own in {False, not each.needs_twin}],
)
def test_a_wrong_kernel_is_named(name, own, precision):
    fault, result = FAULTS[name], check(name, precision, own)
    assert place_of(result) == (fault.module, fault.direction), describe(result)
    assert fault.tokens in (result["first_divergence"]["tokens"] or ""), describe(result)


@pytest.mark.mostly_long
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["", "no-projection"])
def test_modules_are_judged_through_checkpoints(name, reentrant):
    model = llama(name)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    result = check_function(partial(train, model, "autocast"), steps=1)
    assert place_of(result) == ((FAULTS[name].module, "backward") if name else (None, None)), (
        describe(result)
    )
    assert name or result["verdict"] == "pass", describe(result)


def train_own(fault, fused):
    train(llama(fault, fused=fused, own=True), "autocast")


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", ["", "beyond-length"])
def test_a_base_scripts_modules_are_the_plain_ones(name):
    result = check_by_base(
        partial(train_own, name, True), partial(train_own, "", False), runs=2, steps=2
    )
    assert place_of(result) == ((FAULTS[name].module, "forward") if name else (None, None)), (
        describe(result)
    )
    assert result["modules_checked"] >= 40, result["notices"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_taps_change_no_number(precision):
    tapped, alone = llama(), llama()
    for each in (tapped, alone):
        each.to(torch.bfloat16 if precision == "bf16" else torch.float32)
    train(alone, precision)
    check_function(partial(train, tapped, precision), steps=2)
    assert all(map(torch.equal, tapped.parameters(), alone.parameters()))


def test_a_compiled_model_says_what_was_given_up():
    model = llama()
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager", fullgraph=True)
    result = check_function(partial(train, model), steps=1)
    assert result["verdict"] == "pass", describe(result)
    assert any("some modules are compiled" in each for each in result["notices"])


def test_modules_that_share_their_work_in_another_way_pass():
    def mlp(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(4 * x)) / 4

    model = llama(fused=False)
    model.model.layers[1].mlp.forward = partial(mlp, model.model.layers[1].mlp)
    result = check_function(partial(train, model, "autocast"), steps=1)
    assert result["verdict"] == "pass", describe(result)
    assert any("share their work" in each for each in result["notices"])


def function(forward, backward):
    def keep_and_forward(context, x):
        context.save_for_backward(x)
        return forward(x)

    methods = {
        "forward": keep_and_forward,
        "backward": lambda context, g: backward(*context.saved_tensors, g),
    }
    return type(
        "Kernel",
        (torch.autograd.Function,),
        {key: staticmethod(each) for key, each in methods.items()},
    )


class Around(nn.Module):
    def __init__(self, apply):
        super().__init__()
        self.apply_it = apply

    def forward(self, x):
        return self.apply_it(x)


class Chain(nn.Sequential):
    def forward(self, input_ids):
        return super().forward(input_ids)


def check_around(middle, precision="fp32"):
    torch.manual_seed(0)
    module = middle if isinstance(middle, nn.Module) else Around(lambda x: middle.apply(x))
    model = Chain(nn.Embedding(97, 24), module, nn.Linear(24, 97))
    return check_function(partial(train, model, precision), steps=1)


def only_in(dtype, x):
    assert x.dtype == dtype
    return x


@pytest.mark.parametrize("factor", [1, 1.02])
def test_a_kernel_without_fp64_is_checked_as_finely_as_it_can_be(factor):
    kernel = function(lambda x: only_in(torch.float32, x).sin(), lambda x, g: factor * g * x.cos())
    result = check_around(kernel)
    if factor != 1:
        assert place_of(result) == ("1", "backward"), describe(result)
        return
    assert result["verdict"] == "pass", describe(result)
    assert 1e-4 < result["resolution"]["gradient"] < 0.01
    assert any("has no fp64" in each for each in result["notices"])


def quantized(x, levels):
    step = x.abs().amax(-1, keepdim=True) / levels
    return (x / step).round() * step


@pytest.mark.parametrize(
    ("forward", "backward", "verdict"),
    [
        (lambda x: x.sign(), lambda x, g: g * (x.abs() < 1), "pass"),
        (partial(quantized, levels=127), lambda x, g: g, "pass"),
        (partial(quantized, levels=7), lambda x, g: g, "pass"),
        (lambda x: x.clone(), lambda x, g: -0.3 * g, "pass"),
        (lambda x: x.clone(), lambda x, g: 0.1 * g, "incomplete"),
        (lambda x: x.clamp(0, 1), lambda x, g: g * (x > 0) * (x < 1), "pass"),
        (lambda x: x.clamp(0, 1), lambda x, g: g * (x > 0), "fail"),
    ],
)
def test_a_backward_that_is_meant_to_differ_does_not_fail(forward, backward, verdict):
    result = check_around(function(forward, backward))
    assert result["verdict"] == verdict, describe(result)


class FusedLoss(torch.autograd.Function):
    """Has its gradients ready before backward, and never keeps the logits."""

    @staticmethod
    def forward(context, hidden, weight, targets, broken):
        logits = hidden @ weight.T
        d_logits = logits.softmax(-1) - nn.functional.one_hot(targets, len(weight))
        context.save_for_backward(d_logits @ weight, d_logits.T @ hidden)
        context.broken = broken
        return nn.functional.cross_entropy(logits, targets, reduction="sum")

    @staticmethod
    def backward(context, d_loss):
        d_hidden, d_weight = context.saved_tensors
        return d_hidden * d_loss, d_weight * (1 if context.broken else d_loss), None, None


class Head(nn.Linear):
    def forward(self, hidden, targets, broken):
        return FusedLoss.apply(hidden, self.weight, targets, broken) / len(targets)


class Fusing(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 8), Head(8, 9, bias=False)

    def forward(self, ids, broken):
        return self.head(self.embed(ids[:-1]), ids[1:], broken)


@pytest.mark.parametrize("broken", [False, True])
def test_a_fused_loss_is_held_against_its_own_forward(broken):
    def loop():
        model = Fusing()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.randint(9, (20,)), broken).backward()
        optimizer.step()

    result = check_function(loop, steps=1)
    assert place_of(result) == (("head", "backward") if broken else (None, None)), describe(result)


class Checkpointed(nn.Module):
    def __init__(self, inner, **how):
        super().__init__()
        self.block, self.how = nn.Sequential(nn.Linear(24, 24), inner, nn.Linear(24, 24)), how

    def forward(self, x):
        return checkpoint(self.block, x, **self.how)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("restores", [True, False])
@pytest.mark.parametrize("functional", [False, True])
def test_a_checkpoint_must_repeat_its_dropout(functional, restores, reentrant):
    inner = Around(lambda x: nn.functional.dropout(x, 0.1)) if functional else nn.Dropout(0.1)
    result = check_around(Checkpointed(inner, use_reentrant=reentrant, preserve_rng_state=restores))
    assert place_of(result) == ((None, None) if restores else ("1.block.1", "forward")), describe(
        result
    )
    assert not restores or result["verdict"] == "pass", describe(result)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls / 4)


def test_a_recomputation_must_repeat_the_first_pass():
    result = check_around(Checkpointed(Counting(), use_reentrant=False), "autocast")
    assert place_of(result) == ("1.block.1", "forward"), describe(result)
    assert "does not repeat its first pass" in result["first_divergence"]["hint"]


def mixture(bias=0.0, jitter=0.0):
    """Its routers choose by scores that are off by that much."""

    def route(self, x):
        logits = nn.functional.linear(x.view(-1, x.shape[-1]), self.weight)
        shares = logits.softmax(-1, torch.float32)
        off = bias * (torch.arange(8) == 0) + jitter * torch.arange(8).remainder(2)
        indices = (shares * (1 + off)).topk(2).indices
        return logits, shares.gather(-1, indices).to(logits.dtype), indices

    model = make_model(
        "qwen3_moe",
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        num_key_value_heads=2,
    )
    for layer in model.model.layers:
        layer.mlp.gate.forward = partial(route, layer.mlp.gate)
    return fuse_norms(model)


def fuse_norms(model):
    mlps = [each.mlp for each in model.model.layers]
    fuse(model)
    for each in mlps:
        del each.forward
    return model


class Penalised(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).tanh()
        self.penalty = hidden.square().mean()
        return 2 * hidden


class WithPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body = (
            nn.Embedding(97, 24),
            nn.Sequential(Penalised(24, 24), nn.Linear(24, 97)),
        )

    def forward(self, input_ids):
        return self.body(self.embed(input_ids)) * (1 + self.body[0].penalty)


def test_a_tensor_may_leave_a_module_by_an_attribute():
    def loop():
        torch.manual_seed(0)
        train(WithPenalty(), "autocast")

    with_reference = {"reference": f"{__file__}:WithPenalty"}
    result = check_function(loop, steps=1, **with_reference)
    assert (result["verdict"], result["modules_checked"]) == ("pass", 3), describe(result)


@pytest.mark.parametrize("precision", ["fp32", "autocast"])
def test_a_balancing_loss_passes_its_gradient_past_the_layers(precision):
    def loop():
        sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        model = make_model(
            "qwen3_moe",
            output_router_logits=True,
            router_aux_loss_coef=0.5,
            num_key_value_heads=2,
            **sizes,
        )
        optimizer, ids = torch.optim.SGD(model.parameters(), 0.05), torch.randint(3, 97, (2, 20))
        with torch.autocast("cpu", enabled=precision == "autocast"):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()

    result = check_function(loop, steps=1)
    assert result["verdict"] == "pass", describe(result)
    of_modules = [each for each in result["steps"][0]["comparisons"] if "module" in each]
    assert {each["direction"] for each in of_modules if each["module"].endswith("gate")} == {
        "forward",
        "backward",
    }


def test_a_near_tie_between_experts_may_fall_either_way():
    result = check_function(partial(train, mixture(jitter=2**-9), "bf16"), steps=2)
    assert result["verdict"] == "pass", describe(result)
    assert result["resolution"]["gradient"] < 0.06


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_router_that_passes_over_a_better_expert_is_named(precision):
    result = check_function(partial(train, mixture(bias=0.1), precision), steps=1)
    assert place_of(result) == ("model.layers.0.mlp.gate", "forward"), describe(result)


@pytest.mark.mostly_long
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("extra", [0, 1])
def test_a_count_that_is_off_by_one_in_a_thousand_fails_in_any_precision(precision, extra):
    def loop():
        model = llama(fused=False).to(torch.bfloat16 if precision == "bf16" else torch.float32)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for ids in torch.randint(3, 97, (2, 5, 101)):
            with torch.autocast("cpu", enabled=precision == "autocast"):
                model(ids, labels=ids, num_items_in_batch=1000 + extra).loss.backward()
        optimizer.step()

    result = check_function(loop, steps=1, require=["gradient"])
    assert result["verdict"] == ("fail" if extra else "pass"), describe(result)
    if extra:
        assert place_of(result) == (None, None)
        assert "times too small" in result["first_divergence"]["hint"]
    elif precision != "fp32":
        assert result["resolution"]["factor"] < 1e-3


def test_a_result_says_what_was_tested(trace):
    model = llama(fused=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with twinstep.Recorder(model, optimizer, trace, steps=1):
        ids = torch.randint(3, 97, (2, 9))
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    tested = twinstep.check(trace)["tested"]
    assert (tested["model"], tested["versions"]["torch"]) == ("LlamaForCausalLM", torch.__version__)
    assert tested["parameters"] == sum(each.numel() for each in model.parameters())
    assert "2 documents with 18 tokens" in tested["data"]
