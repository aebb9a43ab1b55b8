"""A small training script that knows nothing of Twinstep. --broken forgets a division."""

import sys

import torch
from torch.nn import functional

MICRO_BATCHES = 4

model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Dropout(), torch.nn.Linear(16, 50))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for step in range(1000):
    for tokens in torch.randint(50, (MICRO_BATCHES, 8, 12)):
        loss = functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        (loss if "--broken" in sys.argv else loss / MICRO_BATCHES).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
