"""Tiny models of the kinds that people train, each with a fault of its own kind."""

import tempfile

import peft
import torch
import transformers
from subjects import SIZES, make_model, padded
from torch.nn.attention import flex_attention
from transformers.integrations import flex_attention as integration

IMAGE_TOKEN = 96
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 40, "num_key_value_heads": 2}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    "num_key_value_heads": 2,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
FAMILIES = {
    "qwen3_moe": EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 40},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "gpt_oss": EXPERTS | {"num_local_experts": 4, "head_dim": 8, "sliding_window": 8},
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 4}
    | dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8),
    "qwen3_next": LINEAR_ATTENTION
    | EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 40},
    "qwen3_5_text": LINEAR_ATTENTION,
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2},
}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_CLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8}
_QWEN = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_TEXT = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
WITH_VISION = {
    "llava": {"vision_config": _CLIP, "text_config": _TEXT, "image_token_index": IMAGE_TOKEN},
    "gemma3": {
        "vision_config": _CLIP | {"vision_use_head": False},
        "text_config": _TEXT,
        "image_token_index": IMAGE_TOKEN,
        "mm_tokens_per_image": 4,
    },
    "qwen3_vl": {
        "vision_config": _QWEN | {"deepstack_visual_indexes": [0]},
        "text_config": _TEXT | {"rope_parameters": THREE_AXES},
        "image_token_id": IMAGE_TOKEN,
    },
    "qwen3_5": {
        "vision_config": _QWEN,
        "text_config": _TEXT
        | LINEAR_ATTENTION
        | {"rope_parameters": THREE_AXES | {"partial_rotary_factor": 1}},
        "image_token_id": IMAGE_TOKEN,
    },
}


def family(name, **options):
    if name in FAMILIES:
        return make_model(name, **(FAMILIES[name] | options))
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(name, **WITH_VISION[name])
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model.train()


def with_images(name, documents):
    """Each document begins with an image of four tokens."""
    batch = padded(
        [
            {
                "input_ids": [1, *[IMAGE_TOKEN] * 4, *(i % IMAGE_TOKEN for i in each["input_ids"])],
                "labels": [*[-100] * 5, *each["labels"]],
            }
            for each in documents
        ]
    )
    is_image, count = (batch["input_ids"] == IMAGE_TOKEN).long(), len(documents)
    if not name.startswith("qwen"):
        batch |= {"token_type_ids": is_image} if name == "gemma3" else {}
        return batch | {"pixel_values": torch.randn(count, 3, 8, 8)}
    return batch | {
        "pixel_values": torch.randn(count * 16, 3 * 2 * 4 * 4),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * count),
        "mm_token_type_ids": is_image,
    }


def qlora(compute=torch.bfloat16):
    with tempfile.TemporaryDirectory() as folder:
        make_model(hidden_size=64, intermediate_size=128).save_pretrained(folder)
        quantization = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=quantization
        )
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(peft.prepare_model_for_kbit_training(model), config).train()


def in_fp8():
    from torchao import float8

    model = make_model(hidden_size=64, intermediate_size=128)
    float8.convert_to_float8_training(
        model,
        config=float8.Float8LinearConfig(emulate=True),
        module_filter_fn=lambda _, path: path != "lm_head",
    )
    return model


def with_flex_attention(monkeypatch, spoil=lambda mask: mask):
    """PyTorch compiles its backward for a GPU only. Traced and left unfused, it runs anywhere."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    traced = torch.compile(flex_attention.flex_attention, backend="aot_eager", dynamic=False)

    def attend(q, k, v, training, block_mask, **kwargs):
        return traced(q, k, v, block_mask=spoil(block_mask), **kwargs)

    monkeypatch.setattr(integration, "compile_friendly_flex_attention", attend)
    monkeypatch.setattr(transformers.masking_utils, "create_block_mask", block_mask_of)
    model = make_model(head_dim=16, use_cache=False)
    model.set_attn_implementation("flex_attention")
    return model


def block_mask_of(*args, _compile=False, **kwargs):
    return flex_attention.create_block_mask(*args, **kwargs)


class Times(torch.autograd.Function):
    """A backward pass with a wrong factor."""

    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context, d):
        return d * context.factor, None


def spoil_argument(module, number, factor):
    """Its backward gives that argument a wrong gradient."""
    forward = module.forward

    def wrong(*args, **kwargs):
        args = list(args)
        args[number] = Times.apply(args[number], factor)
        return forward(*args, **kwargs)

    module.forward = wrong


def spoil_parameter(module, name, factor):
    forward = module.forward

    def wrong(*args, **kwargs):
        own = module._parameters[name]
        module._parameters[name] = Times.apply(own, factor)
        try:
            return forward(*args, **kwargs)
        finally:
            module._parameters[name] = own

    module.forward = wrong
