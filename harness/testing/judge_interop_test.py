"""The judge on the cases that are hardest for a noise model, with transformers as the subject."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

ADAMW = {"name": "adamw", "eps": 1e-8, "weight_decay": 0.1, "clip_norm": 0.5}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "autocast": torch.float32}


def make_model(family, attention="sdpa", vocabulary=97, **options):
    if family == "gpt2":
        dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        config = GPT2Config(n_embd=32, n_layer=2, n_head=4, **dropout, **options)
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2}
        config = LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes, **options)
    config.vocab_size = vocabulary
    config.bos_token_id = config.eos_token_id = None
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def adamw_for(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-8, weight_decay=0.1)


class PlainLamb:
    """LAMB as most libraries write it: with PyTorch's own fp32 norms."""

    def __init__(self, model, decay):
        self.parameters, self.decay = list(model.parameters()), decay

    @torch.no_grad()
    def step(self):  # a first step only
        for weight in self.parameters:
            update = weight.grad / (weight.grad.abs() + 1e-6) + self.decay * weight
            weight -= 0.01 * weight.norm() / update.norm() * update


def record(folder, model, batches, arithmetic, optimizer=None, settings=ADAMW):
    """Writes a trace with a step for each batch of equally long documents."""
    folder.mkdir()
    optimizer = optimizer or adamw_for(model)
    header = {
        "format": "twinstep-trace/1",
        "precision": "fp32" if arithmetic == "fp32" else "bf16",
        "model": model.config.to_dict(),
        "optimizer": settings,
    }
    (folder / "trace.json").write_text(json.dumps(header))
    masters = dict(model.named_parameters())
    for number, ids in enumerate(batches, 1):
        working = copy.deepcopy(model)
        for tensor in working.parameters():  # not the rotary frequencies, which are a buffer
            tensor.data = tensor.data.to(DTYPES[arithmetic])
        with torch.autocast("cpu", torch.bfloat16, enabled=arithmetic == "autocast"):
            loss = working(ids, labels=ids).loss
        loss.backward()
        tensors = {}
        for name, parameter in working.named_parameters():
            masters[name].grad = parameter.grad.float()
            tensors[f"weights/{name}"] = masters[name].detach().clone()
            tensors[f"grad/{name}"] = masters[name].grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(masters.values(), settings.get("clip_norm", 1e30))
        optimizer.step()
        tensors |= {f"updated/{name}": weight.detach() for name, weight in masters.items()}
        save_file(tensors, folder / f"step-{number:06}.safetensors")
        documents = [{"input_ids": row} for row in ids.tolist()]
        step = {"lr": 0.01, "loss": loss.item(), "grad_norm": norm.item(), "documents": documents}
        (folder / f"step-{number:06}.json").write_text(json.dumps(step))
    return folder


def assert_no_alarm(twinstep, trace, arithmetic):
    """In 16 bits the noise of such steps may be too large for the gradient to be decided."""
    required = "gradient,update" if arithmetic == "fp32" else "update"
    assert twinstep("check", "--require", required, trace)["verdict"] == "pass"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


@pytest.mark.mostly_long
@pytest.mark.parametrize("arithmetic", DTYPES)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_steps_of_two_or_three_tokens_do_not_fail(
    twinstep, tmp_path, family, attention, arithmetic
):
    batches = [torch.randint(97, (1, 2 + step % 2)) for step in range(40)]
    trace = record(tmp_path / "trace", make_model(family, attention), batches, arithmetic)
    assert_no_alarm(twinstep, trace, arithmetic)


@pytest.mark.long
@pytest.mark.parametrize("arithmetic", DTYPES)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_8192_tokens_in_one_micro_batch_do_not_fail(twinstep, tmp_path, family, arithmetic):
    batches = [torch.randint(8, (64, 128)) for _ in range(2)]  # few tokens, so long sums for each
    trace = record(tmp_path / "trace", make_model(family), batches, arithmetic)
    assert_no_alarm(twinstep, trace, arithmetic)


def repeating(rows, length):
    return torch.randint(97, (rows, 8)).repeat(1, length // 8)


@pytest.fixture(scope="module")
def trained_llama():
    torch.manual_seed(1)
    model = make_model("llama", pad_token_id=3, attention_bias=True, mlp_bias=True)
    optimizer = adamw_for(model)
    for ids in (repeating(8, 32) for _ in range(300)):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.long
@pytest.mark.parametrize("arithmetic", DTYPES)
def test_2048_tokens_of_a_trained_llama_do_not_fail(twinstep, tmp_path, trained_llama, arithmetic):
    model = copy.deepcopy(trained_llama)
    trace = record(tmp_path / "trace", model, [repeating(1, 2048)], arithmetic)
    assert_no_alarm(twinstep, trace, arithmetic)


@pytest.mark.long
@pytest.mark.parametrize("decay", [0.01, 0.0])
def test_narrow_norms_of_a_large_tensor_pass_and_hide_no_missing_decay(twinstep, tmp_path, decay):
    model = make_model("llama", vocabulary=400_000, tie_word_embeddings=True)
    settings = {"name": "lamb", "weight_decay": 0.01}
    batches = [torch.randint(400_000, (2, 8))]
    trace = record(tmp_path / "trace", model, batches, "fp32", PlainLamb(model, decay), settings)
    divergence = twinstep("check", trace)["first_divergence"]
    assert (divergence and divergence["stage"]) == (None if decay else "update")
