"""A KL penalty is differentiated as if its samples did not depend on the policy."""

import torch
import toy

BETA = 0.1


def plain(seed: int) -> None:
    model, reference = toy.Model(seed), toy.Model(seed + 1).requires_grad_(False)
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        tokens, mask, advantages = toy.rollouts(seed, step)
        log_probs = toy.log_probs(model, tokens)
        cost = BETA * (log_probs - toy.log_probs(reference, tokens)) - advantages
        # The gradient of an expected cost: that of the cost, plus the cost times that of the
        # sample's log-probability.
        (cost + cost.detach() * (log_probs - log_probs.detach()))[mask].mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fast(seed: int, broken: bool) -> None:
    model, reference = toy.Model(seed), toy.Model(seed + 1).requires_grad_(False)
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        tokens, mask, advantages = toy.rollouts(seed, step)
        for rows in torch.arange(toy.DOCUMENTS).chunk(2):
            log_probs = toy.log_probs(model, tokens[rows])
            ratio = (log_probs - log_probs.detach()).exp()  # 1, but with a gradient
            kl = log_probs - toy.log_probs(reference, tokens[rows])
            # Broken: without the ratio, the loss is the same but the reference drops out of its
            # gradient.
            penalty = kl if broken else ratio * kl
            losses = BETA * penalty - advantages[rows] * ratio
            ((losses * mask[rows]).sum() / mask.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast)
