"""Usage: every_model.py sampled|whole PRECISION [MODEL_TYPE]... See ci/measure/every-model."""

import multiprocessing
import os
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import torch
import transformers
from sampling_test import trainer
from subjects import SIZES, padded
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from unattended import check_function, check_sampled, describe

LARGEST = 1 << 22  # parameters; a larger model has a size that is not known here
SMALL = {
    64: "hidden_size n_embd d_model n_embed embedding_size word_embed_proj_dim emb_dim "
    "embedding_dim attention_hidden_size lru_width hidden_size_per_layer_input",
    96: "intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size d_inner "
    "intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size dim_ff",
    16: "head_dim kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank "
    "linear_key_head_dim linear_value_head_dim state_size mamba_d_state chunk_size d_head dim_head "
    "q_lora_rank mamba_chunk_size global_head_dim index_head_dim ssm_state_size",
    8: "rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads mamba_n_heads mamba_num_heads index_n_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "pad_token_id",
}
VISION = {"depth": 1, "image_size": 32, "out_hidden_size": 64, "output_channels": 64}
#: What cannot be told from a key's name.
SPECIAL = {
    "blt": {"encoder_hash_byte_group_vocab": 50, "patch_in_forward": True},
    "blt_local_encoder": {"hidden_size_global": 64},
    "blt_local_decoder": {"hidden_size_global": 64},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0, "num_hidden_layers": 5},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"zero_expert_num": 2, "head_dim": 16},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "phi4_multimodal_audio": {"num_blocks": 1, "ext_pw_out_channel": 64, "nemo_conv_channels": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "feed_forward_size": 96},
    "roc_bert": {"shape_vocab_size": 9, "pronunciation_vocab_size": 9},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "num_hidden_layers": 6}
    | {"use_mamba_kernels": False, "attention_hidden_size": 128},
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "n_mamba_heads": 2,
        "attention_hidden_size": 128,
    },
}


def _made_small(config):
    """Keywords for its class: every size that is known here made small, and no dropout."""
    defaults = config.to_dict()
    changes = {key: size for size, keys in SMALL.items() for key in keys.split()} | VISION
    changes |= {key: SIZES[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")}
    changes |= {key: 0.0 for key in defaults if "drop" in key and type(defaults[key]) is float}
    changes |= {"is_decoder": True, "use_cache": False, "vocab_size_per_layer_input": 97}
    changes = {key: each for key, each in changes.items() if key in defaults}
    for key in config.sub_configs:
        if (inner := getattr(config, key)) is not None:
            changes[key] = _made_small(inner)
    return changes | SPECIAL.get(config.model_type, {})


def tiny_config(name):
    default = transformers.AutoConfig.for_model(name)
    return transformers.AutoConfig.for_model(name, **_made_small(default))


def tiny_model(name):
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(tiny_config(name))
    if sum(each.numel() for each in outline.parameters()) > LARGEST:
        raise ValueError("it stays large")
    torch.manual_seed(1)
    return transformers.AutoModelForCausalLM.from_config(tiny_config(name)).train()


def shifted_by_the_caller(documents):
    batch = padded(documents)
    return batch | {"labels": batch["labels"].roll(-1, 1)}  # the first is always masked


def shows_a_leak(model):
    """Without Twinstep: the last tokens change the first logits."""
    ids = torch.arange(3, 43)[None]
    first, second = (model.eval()(each).logits[:, :22] for each in (ids, ids.where(ids < 25, 50)))
    return not first.equal(second)


def judge_one(case):
    name, effort, precision = case
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    verdict = "does not train"
    with suppress(Exception):  # the library's code may raise anything at these sizes
        trainer(tiny_model(name), precision=precision)()
        verdict = ""
    if verdict:
        print(name, verdict, flush=True)
        return verdict
    check = check_sampled if effort == "sampled" else check_function
    result = check(trainer(tiny_model(name), precision=precision), steps=2)
    if "does not shift" in describe(result):
        print(name, "does not shift its labels, so it is given shifted ones", flush=True)
        loop = trainer(tiny_model(name), shifted_by_the_caller, precision)
        result = check(loop, steps=2)
    if result["verdict"] == "fail" and shows_a_leak(tiny_model(name)):
        result["verdict"] = "fail, and leaks without Twinstep"
    if effort == "sampled" and result["verdict"] == "pass" and "sampled" not in result:
        result = {"verdict": "unsampled", "reason": result["notices"]}
    if result["verdict"] != "pass":
        print(name, describe(result), flush=True)
    return result["verdict"]


def main():
    effort, precision, *names = sys.argv[1:]
    cases = [(name, effort, precision) for name in names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), mp_context=context) as pool:
        print(dict(Counter(pool.map(judge_one, cases))))


if __name__ == "__main__":
    main()
