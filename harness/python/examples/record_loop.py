"""python record_loop.py TRACE: records two steps of a tiny Llama, and has them judged."""

import sys

import torch
import transformers

import twinstep

torch.manual_seed(1)
config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=8, intermediate_size=12, num_hidden_layers=1, num_attention_heads=2
)
model = transformers.LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

with twinstep.Recorder(model, optimizer, sys.argv[1], steps=2, replace=True):
    for _ in range(2):
        tokens = torch.randint(config.vocab_size, (3, 10))
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

twinstep.assert_agrees(sys.argv[1])
print(f"{sys.argv[1]} agrees with the reference")
