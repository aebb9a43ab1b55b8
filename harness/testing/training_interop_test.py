"""`train` with real torchrun, and its model in transformers."""

import json
import socket
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

MODELS = {
    "llama": "hidden_size = 32\nintermediate_size = 48\nnum_hidden_layers = 2\n"
    "num_attention_heads = 4\nnum_key_value_heads = 2\nrope_theta = 50\nrms_norm_eps = 1e-3\n",
    "gpt2": "n_embd = 32\nn_layer = 2\nn_head = 4\n",
}
TOKENS = [[5, 9, 2, 40, 7, 7, 31], [11, 3, 60, 8]]


def write_scenario(folder, family, tied):
    (folder / "data.jsonl").write_text("".join(json.dumps({"input_ids": t}) + "\n" for t in TOKENS))
    scenario = folder / "scenario.toml"
    scenario.write_text(
        f"threads = 1\ndata.path = 'data.jsonl'\noptimizer.lr = 0.1\n[model]\n"
        f"model_type = '{family}'\nvocab_size = 64\ntie_word_embeddings = {json.dumps(tied)}\n"
        + MODELS[family]
    )
    return scenario


@pytest.mark.mostly_long
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", MODELS)
def test_the_final_model_gives_the_next_steps_loss_in_transformers(
    twinstep, tmp_path, family, tied
):
    train = ["train", write_scenario(tmp_path, family, tied), "--out", tmp_path / "out"]
    twinstep(*train, "--set", "steps=8")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    documents = [torch.tensor([tokens]) for tokens in TOKENS]
    summed = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)

    assert twinstep(*train, "--set", "steps=9")["final_loss"] == pytest.approx(summed / 9, rel=1e-5)


@pytest.mark.long
def test_torchrun_ends_on_the_weights_of_our_own_ranks(twinstep, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    train = ["train", write_scenario(tmp_path, "llama", True), "--set", "zero.stage=3", "--out"]

    own = twinstep(*train, tmp_path / "own", "--set", "zero.ranks=2")
    twinstep(*train, tmp_path / "launched", "--set", "steps=2", launcher=torchrun)
    launched = twinstep(*train, tmp_path / "launched", launcher=torchrun)

    assert launched["resumed_from_step"] == 2
    assert launched["weights_sha256"] == own["weights_sha256"]
