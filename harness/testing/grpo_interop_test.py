"""`policy_gradient` on shared prompts, against the loss of TRL's own GRPOTrainer."""

import json

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

VOCABULARY, PROMPT, ANSWER = 64, 9, 7


def grpo_trainer(folder, loss_type):
    import datasets
    import trl

    torch.manual_seed(1)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_attention_heads=2, initializer_range=0.2, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder / "model")
    words = tokenizers.models.WordLevel({"<pad>": 0, "<end>": 1}, "<pad>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="<pad>", eos_token="<end>"
    )
    arguments = trl.GRPOConfig(
        folder / "trl", use_cpu=True, bf16=False, loss_type=loss_type, epsilon_high=0.28
    )
    trainer = trl.GRPOTrainer(
        model,
        lambda completions, **_: [0.0] * len(completions),
        arguments,
        train_dataset=datasets.Dataset.from_list([{"prompt": "a"}] * 8),
        processing_class=tokenizer,
    )
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    return trainer


def rollouts(model, with_old):
    """Two prompts with four answers each, as TRL holds them."""
    prompts = torch.randint(2, VOCABULARY, (2, PROMPT)).repeat_interleave(4, 0)
    answers = torch.randint(2, VOCABULARY, (8, ANSWER))
    answers[1, :3] = answers[0, :3]
    mask = (torch.arange(ANSWER) < torch.tensor([7, 5, 1, 3, 7, 2, 6, 4])[:, None]).long()
    inputs = {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": answers,
        "completion_mask": mask,
        "advantages": torch.randn(8),
        "num_items_in_batch": mask.sum(),
    }
    if with_old:
        logits = model(torch.cat([prompts, answers], 1)).logits[:, PROMPT - 1 : -1].detach()
        now = logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]
        inputs["old_per_token_logps"] = (now + 0.3 * torch.randn_like(now)).clamp(max=0)
    return inputs


def records(inputs):
    for row, length in enumerate(inputs["completion_mask"].sum(1).tolist()):
        answer = inputs["completion_ids"][row, :length].tolist()
        record = {
            "input_ids": inputs["prompt_ids"][row].tolist() + answer,
            "labels": [-100] * PROMPT + answer,
            "advantage": inputs["advantages"][row].item(),
        }
        if "old_per_token_logps" in inputs:
            record["old_log_probs"] = inputs["old_per_token_logps"][row, :length].tolist()
        yield json.dumps(record) + "\n"


@pytest.mark.mostly_long
@pytest.mark.parametrize("with_old", [True, False])
@pytest.mark.parametrize(("weighting", "loss_type"), [("token", "dapo"), ("sequence", "grpo")])
def test_the_loss_and_the_gradient_are_trls(twinstep, tmp_path, weighting, loss_type, with_old):
    trainer = grpo_trainer(tmp_path, loss_type)
    inputs = rollouts(trainer.model, with_old)
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    clipped = trainer._metrics["train"]["clip_ratio/region_mean"][0]
    assert 0.1 < clipped < 0.9 if with_old else clipped == 0

    (tmp_path / "d.jsonl").write_text("".join(records(inputs)))
    # With a beta1 of 0, the first moment is the gradient.
    (tmp_path / "s.toml").write_text(
        'steps = 1\ntimed = false\nmodel.path = "model"\ndata.path = "d.jsonl"\n'
        'optimizer.betas = [0, 0.9]\nloss.name = "policy_gradient"\nloss.epsilon_high = 0.28\n'
        f'loss.weighting = "{weighting}"\n'
    )
    judged = twinstep("run", tmp_path / "s.toml")
    assert judged["verdict"] == "pass"
    assert judged["steps"][0]["loss"] == pytest.approx(loss.item(), abs=2e-6)

    twinstep("train", tmp_path / "s.toml", "--out", tmp_path / "out")
    state = {}
    for file in (tmp_path / "out").glob("checkpoint-*/*.safetensors"):
        state |= safetensors.torch.load_file(file)
    for name, parameter in trainer.model.named_parameters():
        assert (state[f"m/{name}"] - parameter.grad).norm() <= 1e-4 * parameter.grad.norm(), name
