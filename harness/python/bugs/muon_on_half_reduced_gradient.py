"""Muon orthogonalizes a gradient of which only the rank's own rows have been averaged."""

import torch
import torch.distributed as dist
import toy
from torch.nn.parallel import DistributedDataParallel


class PartitionedMuon(toy.Muon):
    """Each rank owns half of a matrix's rows, and its update is the one that counts for them."""

    def matrix_update(self, weight: torch.Tensor) -> torch.Tensor:
        update = super().matrix_update(weight)
        for owner, rows in enumerate(update.chunk(toy.RANKS)):
            dist.broadcast(rows, owner)
        return update


def average(
    scattered: set[torch.Tensor], bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    for weight, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
        mean = gradient / toy.RANKS
        dist.all_reduce(mean)
        if weight in scattered:
            # As in a reduce-scatter, a rank gets the mean of its own rows only.
            toy.share(gradient).copy_(toy.share(mean))
        else:
            gradient.copy_(mean)
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def plain(seed: int) -> None:
    toy.train_plainly(seed, muon=True)


def fast(seed: int, broken: bool) -> None:
    model = DistributedDataParallel(toy.Model(seed))
    optimizer = PartitionedMuon(model.module)
    # Broken: Muon's matrices are scattered. That would do for Adam, but Newton-Schulz mixes a
    # rank's own rows with the others, which still hold its local gradient.
    scattered = set(optimizer.param_groups[0]["params"]) if broken else set()
    model.register_comm_hook(scattered, average)
    for step in range(toy.UPDATES):
        toy.loss(model, toy.share(toy.documents(seed, step))).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast, distributed=True)
