"""The EMA's update count is not in the checkpoint, so its warm-up starts over on resume."""

import copy
import math

import torch
import toy
from torch import Tensor, nn

DECAY, WARMUP = 0.99, 4


class Average(nn.Module):  # type: ignore[misc]
    updates: Tensor | int

    def __init__(self, model: nn.Module, broken: bool) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).requires_grad_(False)
        if broken:
            self.updates = 0
        else:
            self.register_buffer("updates", torch.tensor(0))

    def update(self, model: nn.Module) -> None:
        self.updates += 1
        decay = DECAY * (1 - math.exp(-int(self.updates) / WARMUP))
        for average, weight in zip(self.model.parameters(), model.parameters(), strict=True):
            average.lerp_(weight.detach(), 1 - decay)


def train(run: toy.Run) -> None:
    model = toy.Model(run.seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    ema = Average(model, run.broken)
    path = run.folder / "checkpoint.pt"
    if run.resume:
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        ema.load_state_dict(saved["ema"])

    for step in run.steps:
        toy.loss(model, toy.documents(run.seed, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        ema.update(model)
        if step + 1 == toy.SAVE_AFTER:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "ema": ema.state_dict()}, path)
    print(f"validation loss {toy.loss(ema.model, toy.documents(run.seed, toy.UPDATES)):.6f}")


if __name__ == "__main__":
    toy.main_with_resume(train)
