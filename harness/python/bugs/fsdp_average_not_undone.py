"""The loss is scaled for a sum over the ranks, but FSDP2 takes their mean."""

import toy
from torch.distributed.fsdp import fully_shard


def plain(seed: int) -> None:
    toy.train_plainly(seed)


def fast(seed: int, broken: bool) -> None:
    model = toy.Model(seed)
    fully_shard(model, mesh=toy.mesh())
    optimizer = toy.sgd(model)
    # Broken: nothing cancels FSDP2's division by the number of ranks.
    scale = 1 if broken else toy.RANKS
    for step in range(toy.UPDATES):
        for tokens in toy.share(toy.documents(seed, step)).chunk(2):
            # Divided by the targets of all ranks, so the ranks' losses add up to the mean.
            loss = -toy.log_probs(model, tokens).sum() / toy.TARGETS
            (scale * loss).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast, distributed=True)
