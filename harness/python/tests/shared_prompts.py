"""Usage: shared_prompts.py plain|mask|cache [FAULT]. Groups of answers to one prompt.

`mask` packs a group as one row behind a tree's mask. `cache` runs the prompt once, and the answers
on its keys and values.
"""

import sys

import torch
import transformers
from torch.nn import functional

WAY, FAULT = [*sys.argv[1:], ""][:2]
GROUP, PROMPT, ANSWER = 4, 10, 5

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2
)
model = transformers.LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)


def plain(prompt, answers):
    ids = torch.cat([prompt.expand(GROUP, -1), answers], 1)
    return model(ids).logits[:, PROMPT - 1 : -1]


def mask(prompt, answers):
    branch = torch.cat([torch.zeros(PROMPT), torch.arange(1, GROUP + 1).repeat_interleave(ANSWER)])
    sees = (branch[None] == 0) | (branch[None] == branch[:, None]) | (FAULT == "siblings")
    positions = torch.cat([torch.arange(PROMPT), PROMPT + torch.arange(ANSWER).repeat(GROUP)])
    logits = model(
        torch.cat([prompt, answers.flatten()])[None],
        attention_mask=sees.tril()[None, None],
        position_ids=None if FAULT == "positions" else positions[None],
    ).logits[0]
    first = logits[PROMPT - 1].expand(GROUP, 1, -1)
    return torch.cat([first, logits[PROMPT:].unflatten(0, (GROUP, ANSWER))[:, :-1]], 1)


def cache(prompt, answers):
    shared = model(prompt[None], use_cache=True)
    past = shared.past_key_values
    if FAULT == "detached":
        for layer in past.layers:
            layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
    past.batch_repeat_interleave(GROUP)
    rest = model(answers[:, :-1], past_key_values=past).logits
    return torch.cat([shared.logits[:, -1:].expand(GROUP, 1, -1), rest], 1)


for _ in range(3):
    for _ in range(2):
        prompt, answers = torch.randint(64, (PROMPT,)), torch.randint(64, (GROUP, ANSWER))
        logits = {"plain": plain, "mask": mask, "cache": cache}[WAY](prompt, answers)
        (functional.cross_entropy(logits.flatten(0, 1), answers.flatten()) / 2).backward()
    optimizer.step()
    optimizer.zero_grad()
