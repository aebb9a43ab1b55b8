"""Usage: liger_loop.py small|large [FAULT]. A Llama under Liger's kernels, for liger_test.py."""

import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import torch
import transformers
from liger_kernel.ops import fused_linear_cross_entropy, rope
from liger_kernel.transformers import apply_liger_kernel_to_llama

size, fault = (*sys.argv[1:], "")[:2]
if fault == "rotary":  # backward turns the same way as forward
    turn_back = rope.rope_backward
    rope.rope_backward = lambda dq, dk, cos, sin, **rest: turn_back(dq, dk, cos, -sin, **rest)
if fault == "loss":  # backward forgets the factor that the loss was given
    fused_linear_cross_entropy.fused_linear_cross_entropy_backward = lambda _, *kept: kept

# The interpreter cannot run the norm and SwiGLU.
apply_liger_kernel_to_llama(rms_norm=False, swiglu=False)
torch.manual_seed(0)
width, layers = {"small": (32, 2), "large": (1024, 1)}[size]
config = transformers.LlamaConfig(
    vocab_size=4 * width,
    hidden_size=width,
    intermediate_size=4 * width,
    num_hidden_layers=layers,
    num_attention_heads=4,
    num_key_value_heads=2,
    use_cache=False,
)
model = transformers.LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for step in torch.randint(config.vocab_size, (3, 2, 2, 12)):
    for ids in step:
        (model(ids, labels=ids).loss / len(step)).backward()
    optimizer.step()
    optimizer.zero_grad()
