"""Each kind of model that people train passes, and fails on a fault of its own kind."""

import sys
from functools import partial

import model_kinds as kinds
import pytest
import torch
from every_model import tiny_model
from model_kinds import Times, family, spoil_argument, spoil_parameter
from sampling_test import outside, trainer, with_gradient_times
from subjects import make_model, packed
from torch._dynamo.backends.debugging import aot_eager
from unattended import check_function, check_sampled, describe

from twinstep.capture.sampling import structure

pytestmark = pytest.mark.mostly_long
both_efforts = pytest.mark.parametrize("sampled", [True, False])


def check(verdict, model, sampled=True, precision="autocast", **loop):
    if (name := model.config.model_type) in kinds.WITH_VISION:
        loop.setdefault("collate", partial(kinds.with_images, name))
    judge = check_sampled if sampled else check_function
    result = judge(trainer(model, precision=precision, **loop), steps=2)
    assert result["verdict"] == verdict, describe(result)
    assert verdict != "pass" or ("sampled" in result) == sampled, result["notices"]
    return result.get("first_divergence") or result


def place_of(found):
    return found["module"], found["direction"]


@pytest.mark.parametrize("precision", ["autocast", "fp32", "bf16"])
@pytest.mark.parametrize("name", sorted([*kinds.FAMILIES, *kinds.WITH_VISION], reverse=True))
def test_a_family_is_sampled_and_passes(name, precision):
    check("pass", family(name), precision=precision)


@pytest.mark.long
@both_efforts
def test_calls_of_one_module_may_come_in_any_order(sampled, monkeypatch):
    kinds_of_layers = ["sliding_attention", "full_attention"]
    for order in (1, -1):  # one of which is not the twin's
        model = make_model("gemma3_text", layer_types=kinds_of_layers, sliding_window=8)
        in_order = lambda _, order=order: kinds_of_layers[::order]  # noqa: E731
        monkeypatch.setattr(sys.modules[type(model).__module__], "set", in_order, raising=False)
        check("pass", model, sampled)


@pytest.mark.long
@pytest.mark.parametrize("name", ["bloom", "minimax_m2", "granitemoe", "gemma4_text"])
def test_code_that_is_not_by_token_is_sampled_by_blocks(name):
    check("pass", tiny_model(name))
    model = tiny_model(name)
    norms = [each for each in model.modules() if "Norm" in type(each).__name__]
    spoil_argument(norms[len(norms) // 2], 0, 1.1)
    assert check("fail", model)["direction"] == "backward"


def rolls_its_indices(block):
    block.gate.register_forward_hook(lambda _, __, out: (*out[:2], out[2].roll(1, 1)))


def loses_the_last_tokens_experts(block):
    def drop(_, arguments):
        x, indices, weights = arguments
        return x, indices, weights * (torch.arange(len(x)) > 0)[:, None]

    block.experts.register_forward_pre_hook(drop)


def doubles_one_experts_gradient(block):
    spoil_parameter(block.experts, "gate_up_proj", torch.tensor([1, 1, 1.2, 1])[:, None, None])


MIXTURE_FAULTS = {
    "router's gradient": (lambda block: spoil_parameter(block.gate, "weight", 1.05), "gate"),
    "detached weights": (lambda block: spoil_argument(block.experts, 2, 0), "experts"),
    "one expert's gradient": (doubles_one_experts_gradient, "experts"),
    "other experts": (rolls_its_indices, "gate"),
    "a dropped token": (loses_the_last_tokens_experts, "experts"),
}


@pytest.mark.long
@pytest.mark.parametrize("fault", MIXTURE_FAULTS)
def test_a_fault_of_a_mixture_is_named(fault):
    model, (plant, name) = family("qwen3_moe"), MIXTURE_FAULTS[fault]
    plant(model.model.layers[1].mlp)
    assert check("fail", model)["module"] == f"model.layers.1.mlp.{name}"


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize("precision", ["fp32", "autocast", "bf16"])
def test_a_balancing_loss_is_held_against_the_librarys(name, precision, monkeypatch):
    make = partial(family, name, output_router_logits=True, router_aux_loss_coef=0.1)
    check("pass", make(), precision=precision)

    library = sys.modules[type(make()).__module__]
    right = library.load_balancing_loss_func
    for wrong in (
        lambda logits, *rest: right(tuple(Times.apply(each, 1.1) for each in logits), *rest),
        lambda *given: right(*given).detach(),
    ):
        monkeypatch.setattr(library, "load_balancing_loss_func", wrong)
        check("fail", make(), precision=precision)


@pytest.mark.long
@both_efforts
@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text"])
def test_faults_of_linear_attention_are_named(name, sampled):
    model = family(name)
    spoil_parameter(model.model.layers[0].linear_attn.conv1d, "weight", 1.1)
    assert check("fail", model, sampled)["tensor"] == "model.layers.0.linear_attn.conv1d.weight"

    model = family(name)
    mixer = model.model.layers[0].linear_attn
    rule = mixer.chunk_gated_delta_rule
    mixer.chunk_gated_delta_rule = lambda *qkv, g, **rest: rule(*qkv, g=g * 0, **rest)
    assert place_of(check("fail", model, sampled)) == ("model.layers.0.linear_attn", "forward")


@pytest.mark.long
def test_a_state_that_runs_on_into_the_next_document_fails():
    found = check("fail", family("qwen3_5_text"), collate=packed)
    assert place_of(found) == ("model.layers.0.linear_attn", "forward")


@pytest.mark.long
@pytest.mark.parametrize("name", kinds.WITH_VISION)
def test_blocks_that_are_not_drawn_keep_their_layers_judged(name, monkeypatch):
    monkeypatch.setattr(structure, "MOST_MIRRORED", 0)
    check("pass", family(name))
    for number in range(2):
        model = family(name)
        tower = getattr(model.model, "visual", None) or model.model.vision_tower
        layers = [each for each in tower.modules() if isinstance(each, torch.nn.Linear)]
        spoil_argument(layers[3 * number], 0, 1.2)
        assert check("fail", model)["direction"] == "backward"


@pytest.mark.long
@both_efforts
@pytest.mark.parametrize("name", ["llava", "qwen3_vl"])
def test_images_that_reach_the_wrong_documents_fail(name, sampled):
    model = family(name)
    features = model.model.get_image_features

    def rolled(*args, **kwargs):
        found = features(*args, **kwargs)
        found.pooler_output = [*found.pooler_output[1:], found.pooler_output[0]]
        return found

    model.model.get_image_features = rolled
    assert place_of(check("fail", model, sampled)) == ("model", "forward")


@pytest.mark.long
def test_a_model_with_a_vision_tower_is_sampled_on_text():
    check("pass", family("qwen3_5"), collate=kinds.padded)


@pytest.mark.long
@both_efforts
@pytest.mark.parametrize(
    ("precision", "compute"),
    [("autocast", torch.bfloat16), ("fp32", torch.bfloat16), ("fp32", torch.float32)],
)
def test_qlora(precision, compute, sampled):
    result = check("pass", kinds.qlora(compute), sampled, precision)
    assert result["oracle"]["model"] == "pristine"
    model = kinds.qlora(compute)
    spoil_argument(model.get_base_model().model.layers[1].mlp.up_proj, 0, 0.9)
    found = check("fail", model, sampled, precision)
    assert found["module"].endswith("layers.1.mlp.up_proj")


@pytest.mark.long
@both_efforts
@pytest.mark.parametrize("precision", ["autocast", "bf16", "fp32"])
def test_fp8(precision, sampled):
    train = trainer(kinds.in_fp8(), precision=precision)
    result = check_function(train, steps=2, may_sample=sampled)  # however small it is
    assert result["verdict"] in ("pass", "pass" if sampled else "incomplete"), describe(result)
    model = kinds.in_fp8()
    spoil_argument(model.model.layers[1].mlp.up_proj, 0, 0.75)  # as a stale scale would
    found = check("fail", model, sampled, precision)
    assert place_of(found) == ("model.layers.1.mlp.up_proj", "backward")


@pytest.mark.long
@both_efforts
@pytest.mark.parametrize("own_mask", [False, True])
def test_flex_attention(own_mask, sampled, monkeypatch):
    def collate(documents):
        batch = packed(documents)
        of, length = (batch["position_ids"][0] == 0).cumsum(0), batch["input_ids"].shape[1]
        within = lambda b, h, q, k: (q >= k) & (of[q] == of[k])  # noqa: E731
        mask = kinds.block_mask_of(within, 1, 1, length, length, "cpu")
        return batch | ({"attention_mask": mask} if own_mask else {})

    def only_causal(mask):
        return kinds.block_mask_of(lambda b, h, q, k: q >= k, *mask.shape, "cpu")

    check("pass", kinds.with_flex_attention(monkeypatch), sampled, "fp32", collate=collate)
    leaking = kinds.with_flex_attention(monkeypatch, only_causal)
    check("fail", leaking, sampled, "fp32", collate=collate)


def compiled(way, factor):
    def fused_silu(x, **_):
        """It rounds in other places than PyTorch's, and may have a wrong backward."""
        wide = with_gradient_times(x.float(), factor)
        return (wide.sigmoid() * wide).to(x.dtype)

    def backend(graph, inputs):
        for node in graph.graph.nodes:
            node.target = fused_silu if node.target is torch.nn.functional.silu else node.target
        graph.recompile()
        return aot_eager(graph, inputs)

    torch._dynamo.reset()
    model = make_model(use_cache=False)
    if way == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    for each in model.model.layers if way == "layers" else ():
        each.compile(backend=backend)
    return torch.compile(model, backend=backend) if way == "model" else model


@pytest.mark.long
@both_efforts
@pytest.mark.parametrize(
    ("way", "precision", "loss"),
    [("model", "autocast", None), ("layers", "bf16", None), ("forward", "fp32", outside)],
)
def test_a_compiled_model_is_held_against_its_eager_code(way, precision, loss, sampled):
    check("pass", compiled(way, 1), sampled, precision, loss=loss)
    assert check("fail", compiled(way, 1.2), sampled, precision, loss=loss)["stage"] == "gradient"
