"""Under tensor parallelism, the norm counts a replicated gradient once for each rank."""

import torch
import torch.distributed as dist
import toy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils import clip_grads_with_norm_


def plain(seed: int) -> None:
    toy.train_plainly(seed, clip=True)


def total_norm(model: toy.Model, broken: bool) -> torch.Tensor:
    squares = torch.zeros(())
    for weight in model.parameters():
        if isinstance(weight.grad, DTensor):
            squares += weight.grad.to_local().square().sum()
        elif broken or dist.get_rank() == 0:
            # Broken: every rank adds its copy of a gradient that is the same on all of them.
            squares += weight.grad.square().sum()
    dist.all_reduce(squares)
    return squares.sqrt()


def fast(seed: int, broken: bool) -> None:
    model = toy.Model(seed)
    plan = {"blocks.*.mlp.up": ColwiseParallel(), "blocks.*.mlp.down": RowwiseParallel()}
    parallelize_module(model, toy.mesh(), plan)
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        toy.loss(model, toy.documents(seed, step)).backward()
        norm = total_norm(model, broken)
        clip_grads_with_norm_(model.parameters(), toy.MAX_NORM, norm, foreach=False)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast, distributed=True)
