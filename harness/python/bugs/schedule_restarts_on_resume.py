"""The checkpoint lacks the scheduler's state, so a resumed run warms up again."""

import torch
import toy


def train(run: toy.Run) -> None:
    model = toy.Model(run.seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 4))
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if run.broken:
        # The optimizer's state holds the learning rate, so the first resumed update is still
        # right. Then the new scheduler sets the rate from its own count.
        del parts["scheduler"]
    path = run.folder / "checkpoint.pt"
    if run.resume:
        saved = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for step in run.steps:
        toy.loss(model, toy.documents(run.seed, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step + 1 == toy.SAVE_AFTER:
            torch.save({name: part.state_dict() for name, part in parts.items()}, path)


if __name__ == "__main__":
    toy.main_with_resume(train)
