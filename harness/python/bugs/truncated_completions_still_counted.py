"""Truncated completions are masked out of a policy loss, but stay in its denominator."""

import toy


def plain(seed: int) -> None:
    model = toy.Model(seed)
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        tokens, mask, advantages = toy.rollouts(seed, step)
        log_probs = toy.log_probs(model, tokens)
        losses = -advantages * (log_probs - log_probs.detach()).exp()
        finished = ~mask[:, -1]
        losses[finished][mask[finished]].mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fast(seed: int, broken: bool) -> None:
    model = toy.Model(seed)
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        tokens, generated, advantages = toy.rollouts(seed, step)
        truncated = generated[:, -1:]
        mask = generated & ~truncated
        # Broken: the count is of all generated tokens, from before the mask was applied.
        count = generated.sum() if broken else mask.sum()
        for rows in (slice(0, toy.GROUP), slice(toy.GROUP, None)):
            log_probs = toy.log_probs(model, tokens[rows])
            ratio = (log_probs - log_probs.detach()).exp()
            (-(advantages[rows] * ratio * mask[rows]).sum() / count).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast)
