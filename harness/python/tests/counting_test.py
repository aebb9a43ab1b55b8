"""`flops` and `memory` on models that only transformers can build."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from commands import HERE, TRAINERS
from every_model import tiny_config, tiny_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import flop_counter

from twinstep.counting.lengths import Costs
from twinstep.counting.library_model import build

OURS = "gpt2 llama mistral qwen2 qwen3 gemma3_text phi3 mixtral qwen3_moe gpt_oss deepseek_v3"
OTHERS = (
    "qwen3_5_moe_text deepseek_v4 qwen3_next mamba mamba2 falcon_mamba jamba falcon_h1 lfm2 bloom "
    "gpt_neox opt falcon gemma2 olmo2 olmoe granitemoe jetmoe llama4_text minimax glm4_moe "
    "deepseek_v2 recurrent_gemma gptj cohere2"
)


def quick_first(names):
    first, *rest = names.split()
    return [first, *(pytest.param(each, marks=pytest.mark.long) for each in rest)]


def costs_of(config, longest, is_only_length=True):
    settings = json.loads(config.to_json_string(use_diff=False))
    return Costs(build(settings, torch.float32), longest, is_only_length)


@pytest.fixture
def count(tmp_path):
    def run(command, config, *words):
        if isinstance(config, dict):
            (tmp_path / "config.json").write_text(json.dumps(config))
            config = tmp_path
        done = subprocess.run(
            [os.environ["TWINSTEP_PROGRAM"], command, config, "--json", tmp_path / "out", *words],
            env=os.environ | {"TWINSTEP_PYTHON": sys.executable},
            capture_output=True,
            text=True,
        )
        return json.loads((tmp_path / "out").read_text()) if done.returncode == 0 else done

    return run


def convolution_backward(d_out, _x, weight, *rest, out_shape):
    """PyTorch's own formula leaves the groups out of the weight's gradient."""
    return 2 * d_out.numel() * weight[1:].numel() * sum(rest[-1][:2])


@pytest.mark.parametrize("name", quick_first(OTHERS))
def test_the_count_is_that_of_the_products_that_really_run(name):
    model, length = tiny_model(name).eval(), 40
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    fixed = {torch.ops.aten.convolution_backward: convolution_backward}
    counter = flop_counter.FlopCounterMode(display=False, custom_mapping=fixed)
    with counter, sdpa_kernel(SDPBackend.MATH):
        model(torch.randint(3, 90, (1, length)), use_cache=False).logits.sum().backward()
    assert 2 * costs_of(model.config, length).probes[0].executed == counter.get_total_flops()


@pytest.mark.parametrize("name", quick_first(OURS))
def test_our_formulas_agree_with_it(name, count):
    config = tiny_config(name)
    windows = {"sliding_window": 900} if getattr(config, "sliding_window", None) else {}
    config.update({"max_position_embeddings": 4096, **windows})
    settings = json.loads(config.to_json_string())
    if name == "gemma3_text":  # whose defaults transformers gives a stray key
        del settings["rope_parameters"]
    costs = costs_of(config, 4000, is_only_length=False)
    for length in (7, 4000):
        ours = count("flops", settings, "--length", str(length))
        assert not any("by running" in each for each in ours["notices"])
        head = costs.probes[-1].per_target * (length - 1)
        assert 2 * (costs.needed(length) + head) == int(ours["flops"]["needed"])


@pytest.mark.long
def test_a_config_may_hold_pythons_infinity_and_count_a_data_file(count):
    config = json.loads(tiny_config("mamba2").to_json_string())
    config |= {"time_step_limit": [0.0, float("inf")], "vocab_size": 320}
    data = HERE.parents[2] / "scenarios/examples/train.jsonl"
    found = count("flops", config, "--data", data, "--length", "512", "--batch", "5")
    assert found["documents"] == 5
    assert int(found["flops"]["6nd"]) < int(found["flops"]["needed"]) < int(found["flops"]["palm"])


@pytest.mark.long
def test_long_documents_follow_from_short_ones():
    config = tiny_config("qwen3_5_moe_text")
    probed, derived = (costs_of(config, 1024, is_only) for is_only in (True, False))
    assert derived.needed(1024) == probed.needed(1024)
    assert derived.at(1024, lambda each: each.executed) == probed.probes[0].executed


@pytest.mark.long
def test_a_config_beyond_our_formula_gets_the_same_figures_from_transformers(count):
    config = json.loads(tiny_config("mixtral").to_json_string())
    ours, theirs = (
        count("flops", config | each, "--length", "50") for each in ({}, {"novelty": 1})
    )
    assert "novelty" in theirs["notices"][-1]
    assert int(theirs["flops"].pop("executed")) > int(theirs["flops"]["needed"])
    for key in ("parameters", "active_parameters", "flops"):
        assert theirs[key] == ours[key]
    sharded = ("--set", "zero={ranks=4, stage=3, offload=true}")
    ours, theirs = (count("memory", config | each, *sharded) for each in ({}, {"novelty": 1}))
    for key in ("state_bytes_per_rank", "transferred_bytes_per_step"):
        assert theirs[key] == ours[key]


@pytest.mark.long
@pytest.mark.parametrize(
    ("folder", "text_model"),
    [
        ("qwen3.5-122b-a10b", "Qwen3_5MoeForCausalLM"),
        ("deepseek-v4-flash", "DeepseekV4ForCausalLM"),
    ],
)
def test_published_configs_give_transformers_parameters(folder, text_model, count):
    if not (folder := TRAINERS.parent / "samples" / folder).exists():
        pytest.skip("the shared folder is absent")
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device("meta"):
        parameters = getattr(transformers, text_model)(config).num_parameters()
    for command in ("flops", "memory"):
        found = count(command, folder)
        assert found["parameters"] == parameters
        assert found["active_parameters"] < parameters / 10


@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "lama"}, 'no model_type "lama"'),
        ({"model_type": "vit"}, "reads pixel_values"),
        ({"model_type": "olmo2", "hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "llama", "hiden_size": 64}, "hidden_size"),
        ({"model_type": "llama", "hidden_size": -1}, "hidden_size"),
        ({"model_type": "mamba"}, "give --length"),
    ],
)
def test_what_cannot_be_counted_is_refused_by_name(config, words, count):
    done = count("flops", config)
    assert done.returncode == 2
    assert words in done.stderr
