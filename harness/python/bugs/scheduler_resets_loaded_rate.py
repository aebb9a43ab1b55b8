"""A scheduler built after the optimizer is loaded resets its learning rate for one epoch."""

import math

import torch
import toy


def cosine(epoch: int) -> float:
    return 0.1 + 0.9 * (1 + math.cos(math.pi * epoch / toy.UPDATES)) / 2


def train(run: toy.Run) -> None:
    model = toy.Model(run.seed)
    optimizer = toy.sgd(model)
    path = run.folder / "checkpoint.pt"
    if run.resume:
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    if run.broken:
        # The constructor sets the rate of epoch 0, and the assignment leaves it there.
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, cosine)
        scheduler.last_epoch = run.steps.start
    else:
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, cosine, run.steps.start - 1)

    for step in run.steps:
        toy.loss(model, toy.documents(run.seed, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step + 1 == toy.SAVE_AFTER:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


if __name__ == "__main__":
    toy.main_with_resume(train)
