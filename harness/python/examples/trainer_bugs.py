"""Shows two bugs of transformers' Trainer without Twinstep.

One step takes four equal rows, together or in four micro-batches. The gradient should be the same.
"""

import tempfile
from typing import Any

import torch
import transformers


def gradient(micro_batches: int, balance: float = 0.0, **arguments: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=64,
        hidden_size=16,
        head_dim=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        output_router_logits=balance > 0,
        router_aux_loss_coef=balance,
    )
    model = transformers.Qwen3MoeForCausalLM(config)
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    ids = torch.randint(64, (12,)).tolist()
    with tempfile.TemporaryDirectory() as folder:
        # At a rate of 1, plain SGD moves the weights by the gradient.
        settings = transformers.TrainingArguments(
            folder,
            max_steps=1,
            optim="sgd",
            learning_rate=1,
            max_grad_norm=0,
            use_cpu=True,
            per_device_train_batch_size=4 // micro_batches,
            gradient_accumulation_steps=micro_batches,
            save_strategy="no",
            disable_tqdm=True,
            **arguments,
        )
        rows = [{"input_ids": ids, "labels": [-100, *ids[1:]]}] * 4
        transformers.Trainer(model, settings, train_dataset=rows).train()
    return before - torch.nn.utils.parameters_to_vector(model.parameters()).detach()


plain = [gradient(each) for each in (1, 4)]
smoothed = [gradient(each, label_smoothing_factor=0.1) for each in (1, 4)]
balancing = [gradient(each, balance=1.0) - plain[0] for each in (1, 4)]
for name, (whole, accumulated) in {
    "plain": plain,
    "smoothed": smoothed,
    "balancing": balancing,
}.items():
    ratio = accumulated.norm() / whole.norm()
    print(f"{name}: accumulation makes the gradient {ratio:.3f} times as large")
