"""A DPO loss calls the model inside the DDP wrapper, so the gradients are never averaged."""

import torch
import toy
from torch.nn.parallel import DistributedDataParallel

BETA = 0.5


def pairs(seed: int, step: int) -> torch.Tensor:
    """Rows that alternate between a chosen and a rejected answer to the same prompt."""
    tokens = toy.documents(seed, step)
    tokens[1::2, : toy.PROMPT + 1] = tokens[::2, : toy.PROMPT + 1]
    return tokens


def dpo_loss(model: torch.nn.Module, reference: toy.Model, tokens: torch.Tensor) -> torch.Tensor:
    log_ratios = toy.log_probs(model, tokens) - toy.log_probs(reference, tokens)
    rewards = BETA * log_ratios[:, toy.PROMPT :].sum(dim=1)
    return -torch.nn.functional.logsigmoid(rewards[::2] - rewards[1::2]).mean()


def plain(seed: int) -> None:
    model, reference = toy.Model(seed), toy.Model(seed).requires_grad_(False)
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        dpo_loss(model, reference, pairs(seed, step)).backward()
        optimizer.step()
        optimizer.zero_grad()


def fast(seed: int, broken: bool) -> None:
    model, reference = toy.Model(seed), toy.Model(seed).requires_grad_(False)
    wrapper = DistributedDataParallel(model)
    optimizer = toy.sgd(model)
    # Broken: DDP averages gradients only after a forward pass that went through the wrapper.
    policy = model if broken else wrapper
    for step in range(toy.UPDATES):
        dpo_loss(policy, reference, toy.share(pairs(seed, step))).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast, distributed=True)
