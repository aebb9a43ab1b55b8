"""A checkpoint is saved with the EMA swapped in, and the resumed run trains on from the EMA."""

import torch
import toy
from torch import Tensor, nn

DECAY = 0.9


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.clone() for name, weight in model.state_dict().items()}


def train(run: toy.Run) -> None:
    model = toy.Model(run.seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    average = snapshot(model)
    path = run.folder / "checkpoint.pt"
    if run.resume:
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        average = saved["ema"]["average"]
        if not run.broken:
            model.load_state_dict(saved["ema"]["raw"])

    for step in run.steps:
        toy.loss(model, toy.documents(run.seed, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for name, weight in model.state_dict().items():
            average[name].lerp_(weight, 1 - DECAY)
        if step + 1 == toy.SAVE_AFTER:
            raw = snapshot(model)
            model.load_state_dict(average)
            with torch.no_grad():
                loss = toy.loss(model, toy.documents(run.seed, toy.UPDATES))
            print(f"validation loss {loss:.4f}")
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "ema": {"average": average, "raw": raw}}, path)
            model.load_state_dict(raw)


if __name__ == "__main__":
    toy.main_with_resume(train)
