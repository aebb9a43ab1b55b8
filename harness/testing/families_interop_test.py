"""Every family against transformers: its loss, its gradients, its checkpoints and its counts."""

import json
import subprocess

import pytest
import safetensors.torch
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from twinstep.verdict import find_program

SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 7, "sliding_window": 6}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 2.5, 4.0], "long_factor": [2.0, 3.0, 9.0]}
# Each is a family, keys of its config.json, and keys of the scenario's loss.
TRAINED = {
    "qwen3": ("qwen3", {"head_dim": 12, "attention_bias": True}, {}),
    "qwen3-yarn": ("qwen3", {"head_dim": 16, "rope_scaling": YARN}, {"z_loss": 0.01}),
    "yarn-options": (
        "llama",
        {
            "head_dim": 16,
            "rope_scaling": YARN
            | {"truncate": False, "beta_fast": 8, "mscale": 2.0, "mscale_all_dim": 1.0},
        },
        {},
    ),
    "linear": (
        "llama",
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"label_smoothing": 0.1},
    ),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        {},
    ),
    "mistral": ("mistral", {"sliding_window": 7}, {"label_smoothing": 0.2, "z_loss": 0.02}),
    "gemma3": ("gemma3_text", GEMMA | {"sliding_window_pattern": 2}, {}),
    "gemma3-scaled": (
        "gemma3_text",
        GEMMA
        | {
            "sliding_window_pattern": 3,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        {},
    ),
    "phi3": ("phi3", {"sliding_window": 9}, {}),
    "phi3-longrope": (
        "phi3",
        {
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 64,
            "rope_scaling": LONGROPE,
        },
        {},
    ),
}
EXPERTS = {"num_experts_per_tok": 2}
COUNTED = {
    "mixtral": EXPERTS | {"num_local_experts": 5},
    "qwen3_moe": EXPERTS
    | {"num_experts": 6, "moe_intermediate_size": 12, "mlp_only_layers": [1], "head_dim": 12},
    "gpt_oss": EXPERTS | {"num_local_experts": 4, "head_dim": 8, "sliding_window": 5},
    "deepseek_v3": EXPERTS
    | {
        "num_key_value_heads": 4,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "n_shared_experts": 2,
        "moe_intermediate_size": 12,
        "first_k_dense_replace": 1,
        "q_lora_rank": 14,
        "kv_lora_rank": 10,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 6,
        "v_head_dim": 7,
    },
}


def build(family, keys, **options):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(SIZES | keys)))
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", **options
    )
    with torch.no_grad():  # so that no gain or bias can be ignored unnoticed
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def loss_of(model, documents, label_smoothing=0.0, z_loss=0.0):
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in documents])
    targets = torch.cat([ids[1:] for ids in documents])
    loss = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=label_smoothing)
    return loss + z_loss * logits.logsumexp(1).square().mean()


@pytest.mark.mostly_long
@pytest.mark.parametrize("as_published", [False, True])
@pytest.mark.parametrize("case", TRAINED)
def test_the_loss_the_gradient_and_the_saved_model(twinstep, tmp_path, case, as_published):
    family, keys, objective = TRAINED[case]
    model = build(family, keys)
    model.save_pretrained(tmp_path / "model")
    if as_published:  # in transformers 4's words, which most of the hub's configs have
        config = {"model_type": family} | SIZES | keys
        (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    documents = [torch.randint(SIZES["vocab_size"], (length,)) for length in (60, 3, 25)]
    lines = [json.dumps({"input_ids": ids.tolist()}) for ids in documents]
    (tmp_path / "d.jsonl").write_text("\n".join(lines))
    # With a beta1 of 0, the first moment is the gradient.
    (tmp_path / "s.toml").write_text(
        'steps = 1\ntimed = false\nmodel.path = "model"\ndata.path = "d.jsonl"\n'
        "data.max_length = 64\noptimizer.betas = [0, 0.9]\n"
        + "".join(f"loss.{key} = {value}\n" for key, value in objective.items())
    )
    judged = twinstep("run", tmp_path / "s.toml")
    assert judged["verdict"] == "pass"
    loss = loss_of(model, documents, **objective)
    assert judged["steps"][0]["loss"] == pytest.approx(loss.item(), 2e-6)

    loss.backward()
    twinstep("train", tmp_path / "s.toml", "--out", tmp_path / "out")
    state = {}
    for file in (tmp_path / "out").glob("checkpoint-*/*.safetensors"):
        state |= safetensors.torch.load_file(file)
    for name, parameter in model.named_parameters():
        error = (state[f"m/{name}"] - parameter.grad).norm()
        assert error <= 1e-4 * parameter.grad.norm() + 1e-7, name

    # The config that was written must build the same function.
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(trained) is type(model)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(state[f"weights/{name}"])
        assert loss_of(trained, documents).item() == pytest.approx(
            loss_of(model, documents).item(), 1e-5
        )


@pytest.mark.parametrize("family", COUNTED)
def test_a_mixture_is_counted_as_transformers_runs_it(tmp_path, family):
    model = build(family, COUNTED[family], experts_implementation="eager")
    model.config.save_pretrained(tmp_path)
    length, answer = 23, tmp_path / "answer.json"
    words = [find_program(), "flops", tmp_path, "--length", str(length), "--json", answer]
    subprocess.run(words, check=True)
    counted = json.loads(answer.read_text())
    assert counted["parameters"] == sum(each.numel() for each in model.parameters())
    assert not counted["trainable"]

    ids = torch.randint(SIZES["vocab_size"], (1, length))
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(ids, logits_to_keep=length - 1)
    # transformers multiplies every query with every key, and then masks.
    needed = 0
    for module, by_operator in counter.get_flop_counts().items():
        batched = by_operator.get(torch.ops.aten.bmm, 0)
        if module == "Global":
            needed += sum(by_operator.values()) - batched
        elif module.endswith("self_attn"):
            window = getattr(model.get_submodule(module.split(".", 1)[1]), "sliding_window", None)
            pairs = sum(min(query + 1, window or length) for query in range(length))
            needed += batched // length**2 * pairs
    assert int(counted["flops"]["needed"]) == 3 * needed

    idle = sum(
        each[COUNTED[family]["num_experts_per_tok"] :].numel()
        for name, each in model.named_parameters()
        if ".experts." in name
    )
    assert counted["active_parameters"] == counted["parameters"] - idle
