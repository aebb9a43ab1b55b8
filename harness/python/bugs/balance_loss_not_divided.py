"""The load-balancing loss enters each micro-batch's backward pass at its full weight."""

import toy

MICRO_BATCHES = 4


def plain(seed: int) -> None:
    model = toy.Model(seed, experts=True)
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        loss = toy.loss(model, toy.documents(seed, step))
        for block in model.blocks.values():
            loss = loss + toy.balance_loss(block.mlp.router_logits, block.mlp.chosen)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def fast(seed: int, broken: bool) -> None:
    model = toy.Model(seed, experts=True)
    mixtures = [block.mlp for block in model.blocks.values()]
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        for tokens in toy.documents(seed, step).chunk(MICRO_BATCHES):
            loss = -toy.log_probs(model, tokens).sum() / toy.TARGETS
            balance = sum(toy.balance_loss(mlp.router_logits, mlp.chosen) for mlp in mixtures)
            # Broken: only the language loss is scaled for the whole update.
            weight = 1 if broken else 1 / MICRO_BATCHES
            (loss + weight * balance).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast)
