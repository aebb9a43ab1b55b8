"""Steps that are sampled, on models that are small and taken for large ones."""

import math

import kernels
import peft
import pytest
import torch
import transformers
from model_kinds import Times
from random_loops import draw_sampled, judge
from subjects import SIZES, make_documents, make_model, packed, padded, targets_in
from torch.nn import functional
from unattended import check_sampled, describe

DOCUMENTS = make_documents(12, 40)


def trainer(model, collate=padded, precision="fp32", loss=None, after=None, divisor=targets_in):
    def train():
        own = model.bfloat16() if precision == "bf16" else model
        optimizer = torch.optim.AdamW(own.parameters(), 1e-2)
        optimizer.zero_grad()  # of a run that was broken off
        for step in (DOCUMENTS[:6], DOCUMENTS[6:]):
            for documents in (step[:3], step[3:]):
                batch = collate(documents)
                with torch.autocast("cpu", enabled=precision == "autocast"):
                    mean = loss(own, batch) if loss else own(**batch).loss
                (mean * (targets_in(documents) / divisor(step))).backward()
            if after:
                after(own)
            torch.nn.utils.clip_grad_norm_(own.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()

    return train


def check(verdict, model, **loop):
    result = check_sampled(trainer(model, **loop), steps=2)
    assert result["verdict"] == verdict, describe(result)
    return result.get("first_divergence") or result


def outside(model, batch, change=lambda logits: logits):
    labels = batch.pop("labels")
    logits = change(model(**batch).logits)[:, :-1].float()
    return functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())


def with_gradient_times(x, factor):
    return x.detach() + factor * (x - x.detach())


class FusedLoss(torch.autograd.Function):
    """From the hidden states, without the logits."""

    @staticmethod
    def forward(context, hidden, weight, targets, factors):
        with torch.enable_grad():
            own = [each.detach().requires_grad_() for each in (hidden, weight)]
            loss = functional.cross_entropy(functional.linear(*own).float(), targets)
            gradients = torch.autograd.grad(loss, own)
        context.gradients = [each * f for each, f in zip(gradients, factors[1:], strict=True)]
        return loss.detach() * factors[0]

    @staticmethod
    def backward(context, d):
        return *(d * each for each in context.gradients), None, None


def with_fused_loss(model, factors=(1, 1, 1)):
    def forward(input_ids, labels, attention_mask, **_):
        hidden = model.model(input_ids, attention_mask).last_hidden_state[:, :-1].flatten(0, 1)
        targets = labels[:, 1:].flatten()
        return {"loss": FusedLoss.apply(hidden, model.lm_head.weight, targets, factors)}

    model.forward = forward
    return {"model": model, "loss": lambda model, batch: model(**batch)["loss"]}


@pytest.mark.long
def test_a_fused_loss_is_differenced_at_few_tokens_and_not_in_its_head(monkeypatch):
    in_fp64, forward = [], FusedLoss.forward

    def noting(context, hidden, weight, *rest):
        if hidden.dtype == torch.float64:
            in_fp64.append((len(hidden), weight.requires_grad))
        return forward(context, hidden, weight, *rest)

    monkeypatch.setattr(FusedLoss, "forward", staticmethod(noting))
    assert "sampled" in check("pass", **with_fused_loss(make_model()))
    assert set(in_fp64) == {(32, False)}


@pytest.mark.mostly_long
@pytest.mark.parametrize("precision", ["autocast", "fp32", "bf16"])
def test_a_pass_says_how_much_was_sampled(precision):
    result = check("pass", make_model(hidden_size=96), precision=precision)
    sampled = result["sampled"]
    assert sampled["row_tokens"] == 32 < sampled["tokens"]
    assert 0 < sampled["document_tokens"] < sampled["tokens"]
    assert 0 < sampled["update_elements"] < sampled["elements"]
    assert result["oracle"] == {
        "model": "pristine",
        "objective": "reference",
        "optimizer": "reference",
    }
    assert result["modules_checked"] >= 30
    assert result["resolution"]["gradient"] < (1e-4 if precision == "fp32" else 0.1)


@pytest.mark.long
@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "gpt2", "gpt_neox", "gemma2", "gemma3_text", "mistral", "olmo2"]
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_families_pass(family, precision):
    options = {"attn_pdrop": 0} if family == "gpt2" else {"num_key_value_heads": 2}
    check("pass", make_model(family, sliding_window=8, **options), precision=precision)


@pytest.mark.long
@pytest.mark.parametrize("task", [None, "CAUSAL_LM"])
@pytest.mark.parametrize("fused", [False, True])
def test_adapters_are_sampled_with_their_dropout(task, fused):
    loop = with_fused_loss(make_model()) if fused else {"model": make_model()}
    config = peft.LoraConfig(task_type=task, lora_dropout=0.1, init_lora_weights=False)
    model = loop["model"] = peft.get_peft_model(loop["model"], config)
    assert "sampled" in check("pass", **loop)

    adapter = model.get_base_model().model.layers[1].self_attn.v_proj.lora_B.default
    adapter.forward = lambda x: functional.linear(Times.apply(x, 1.01), adapter.weight)
    assert check("fail", **loop)["module"].endswith("1.self_attn.v_proj.lora_B.default")


@pytest.mark.long
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_pass(reentrant):
    model = make_model()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check("pass", model, precision="autocast")


@pytest.mark.long
@pytest.mark.parametrize("precision", ["autocast", "bf16"])
@pytest.mark.parametrize("fault", kernels.FAULTS)
def test_a_fault_in_a_kernel_is_named(fault, precision):
    result = check_sampled(lambda: kernels.train(kernels.llama(fault), precision), steps=1)
    expected = kernels.FAULTS[fault]
    assert kernels.place_of(result) == (expected.module, expected.direction), describe(result)


@pytest.mark.mostly_long
@pytest.mark.parametrize("precision", ["autocast", "bf16"])
@pytest.mark.parametrize("way", ["in backward", "by a hook", "after backward"])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj", "model.embed_tokens"])
def test_a_factor_of_one_percent_on_one_matrix_fails(name, way, precision):
    model = make_model()
    layer, after = model.get_submodule(name), None
    if way == "by a hook":
        layer.weight.register_hook(lambda gradient: 1.01 * gradient)
    elif way == "after backward":
        after = lambda _: layer.weight.grad.mul_(1.01)  # noqa: E731
    else:
        apply = functional.embedding if "embed" in name else functional.linear
        layer.forward = lambda x: apply(x, Times.apply(layer.weight, 1.01))
    found = check("fail", model, precision=precision, after=after)
    assert found["tensor"] == f"{name}.weight"
    assert "tensors from" not in (found["hint"] or "")


@pytest.mark.long
def test_one_wrong_element_of_a_large_gradient_fails():
    model = make_model(hidden_size=256, intermediate_size=512)
    weight = model.model.layers[0].mlp.down_proj.weight

    def lose_one(gradient):
        gradient.numpy()[101, 307] = 0

    weight.register_post_accumulate_grad_hook(lambda each: lose_one(each.grad))
    assert check("fail", model)["tensor"] == "model.layers.0.mlp.down_proj.weight"


@pytest.mark.long
def test_a_leak_between_packed_documents_fails_in_attention():
    check("pass", make_model(), collate=packed, precision="autocast")
    leaking = lambda documents: packed(documents) | {"use_cache": True}  # noqa: E731
    found = check("fail", make_model(), collate=leaking, precision="autocast")
    assert (found["module"], found["direction"]) == ("model.layers.0.self_attn", "forward")


@pytest.mark.long
def test_the_loss_is_judged_at_every_target():
    check("pass", make_model(), loss=outside)

    def with_some_less(logits):  # at rows that are no edges
        gate = torch.ones(*logits.shape[:2], 1)
        gate[1, torch.arange(logits.shape[1]) % 7 == 3] = 0.9
        return Times.apply(logits, gate)

    found = check("fail", make_model(), loss=lambda *given: outside(*given, with_some_less))
    assert found["stage"] == "gradient"
    assert (
        check("fail", make_model(), divisor=lambda step: targets_in(step) / 2)["cause"]
        == "not-divided"
    )


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("factors", [(1, 1, 1), (1.03, 1, 1), (1, 1.03, 1), (1, 1, 1.03)])
def test_a_fused_head_is_held_against_its_formula(factors, precision):
    verdict = "pass" if factors == (1, 1, 1) else "fail"
    check(verdict, precision=precision, **with_fused_loss(make_model(), factors))


@pytest.mark.long
def test_a_fault_in_the_last_micro_batch_alone_shows_in_the_second_step():
    model, batches = make_model(), []

    def collate(documents):
        batches.append(documents)
        return padded(documents)

    def stale(_, __, output):
        return output.roll(1 - len(batches) % 2, -1)

    model.model.layers[1].mlp.act_fn.register_forward_hook(stale)
    found = check("fail", model, collate=collate)
    assert (found["step"], found["module"]) == (2, "model.layers.1.mlp.act_fn")


@pytest.mark.long
def test_a_step_may_end_before_the_chosen_micro_batch():
    model = make_model()

    def train():
        optimizer = torch.optim.AdamW(model.parameters())
        for micro_batches in (3, 1, 2):
            for _ in range(micro_batches):
                (model(**padded(DOCUMENTS[:3])).loss / micro_batches).backward()
            optimizer.step()
            optimizer.zero_grad()

    result = check_sampled(train)
    assert (result["verdict"], result["sampled"]["row_tokens"]) == ("pass", 32), describe(result)


@pytest.mark.long
@pytest.mark.parametrize(
    ("order", "factor", "verdict"), [(2, 1, "pass"), (2, 1.01, "fail"), (math.inf, 1, "unsampled")]
)
def test_a_norm_that_is_handed_to_the_clipping(order, factor, verdict):
    def clip(model):
        norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()], order)
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, factor * norm)

    check(verdict, make_model(), precision="autocast", after=clip)


@pytest.mark.long
def test_a_loss_that_is_added_up_in_bf16_is_allowed_its_roundings():
    result, wrong = judge(draw_sampled(650277, 21, faulty=False))
    assert not wrong, describe(result)


def shares_a_factor(model):
    mlp = model.model.layers[0].mlp
    mlp.up_proj.register_forward_hook(lambda _, __, output: 2 * output)
    mlp.down_proj.register_forward_hook(lambda _, __, output: output / 2)


def leaves_out_a_layer(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: mlp.down_proj(
        mlp.act_fn(functional.linear(x, mlp.gate_proj.weight)) * mlp.up_proj(x)
    )


def adds_noise(model):
    embedding = model.model.embed_tokens
    embedding.register_forward_hook(lambda _, __, output: output + 0.01 * torch.rand_like(output))


@pytest.mark.long
@pytest.mark.parametrize("change", [shares_a_factor, leaves_out_a_layer, adds_noise])
@pytest.mark.parametrize("frozen", [False, True])
def test_what_a_sample_cannot_tell_is_left_to_a_whole_check(change, frozen):
    model = make_model()
    model.model.layers[0].mlp.requires_grad_(not frozen)
    change(model)
    check("unsampled", model)


@pytest.mark.long
def test_a_model_that_cannot_be_sampled_is_checked_whole_at_once():
    config = transformers.AutoConfig.for_model("roberta", **SIZES)
    result = check("pass", transformers.AutoModelForMaskedLM.from_config(config).eval())
    assert "sampled" not in result
    assert any("checked whole, since" in each for each in result["notices"])
