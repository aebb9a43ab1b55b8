"""A resumed run takes its KL reference from the checkpoint instead of the starting weights."""

import copy

import torch
import toy

BETA = 0.5


def train(run: toy.Run) -> None:
    model = toy.Model(run.seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    reference = copy.deepcopy(model).requires_grad_(False)
    path = run.folder / "checkpoint.pt"
    if run.resume:
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        if run.broken:
            # Copied after the load, the reference is the trained policy, and the KL is 0 again.
            reference = copy.deepcopy(model).requires_grad_(False)

    for step in run.steps:
        tokens, mask, advantages = toy.rollouts(run.seed, step)
        log_probs = toy.log_probs(model, tokens)
        ratio = (log_probs - log_probs.detach()).exp()
        gap = toy.log_probs(reference, tokens) - log_probs
        kl = gap.exp() - gap - 1
        (ratio * (BETA * kl - advantages))[mask].mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step + 1 == toy.SAVE_AFTER:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


if __name__ == "__main__":
    toy.main_with_resume(train)
