"""Tells whether the program's own reference implements a module."""

from typing import Any

_LLAMA = (
    "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "head_dim max_position_embeddings rms_norm_eps pad_token_id rope_theta"
)
_KEYS = {
    "GPT2LMHeadModel": "n_embd n_inner n_layer n_head n_positions layer_norm_epsilon",
    "LlamaForCausalLM": f"{_LLAMA} attention_bias mlp_bias",
    "MistralForCausalLM": f"{_LLAMA} sliding_window",
    "Qwen2ForCausalLM": _LLAMA,
}
_IMPLEMENTED = {
    "hidden_act": ("silu", "swish"),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1, None),
    "rope_type": ("default", "llama3"),
    "type": ("default", "llama3"),
    "quantization_config": (None,),
}


def known_config(model: Any) -> dict[str, Any] | None:
    """Its config.json, if it is transformers' own model of a family that the program has."""
    libraries = ("transformers.", "torch.nn.modules.")
    stock = all(type(module).__module__.startswith(libraries) for module in model.modules())
    if not stock or type(model).__name__ not in _KEYS:
        return None
    config = model.config.to_dict()
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    settings = config | rope
    if any(settings.get(key, values[0]) not in values for key, values in _IMPLEMENTED.items()):
        return None

    keys = ["model_type", "vocab_size", *_KEYS[type(model).__name__].split()]
    known = {key: settings[key] for key in keys if key in settings}
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    known["tie_word_embeddings"] = head.weight is embedding.weight
    if known["model_type"] == "gpt2":  # the recorder makes sure that there is no dropout
        return known | {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    # A trainer may set the config's padding token after the embedding was made.
    known["pad_token_id"] = embedding.padding_idx
    if "llama3" in (rope.get("rope_type"), rope.get("type")):
        known["rope_scaling"] = rope
    return known
