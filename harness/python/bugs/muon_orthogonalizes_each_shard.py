"""Under tensor parallelism, Muon orthogonalizes each rank's shard as a matrix of its own."""

import torch
import toy
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class ShardedMuon(toy.Muon):
    def __init__(self, model: toy.Model, broken: bool) -> None:
        super().__init__(model)
        self.broken = broken

    def matrix_update(self, weight: torch.Tensor) -> torch.Tensor:
        momentum = self.advance_momentum(weight, weight.grad)
        if not isinstance(momentum, DTensor):
            return toy.orthogonalize(momentum)
        layout = momentum.device_mesh, momentum.placements
        if self.broken:
            # An orthogonalized shard is not a shard of the orthogonalized matrix.
            return DTensor.from_local(toy.orthogonalize(momentum.to_local()), *layout)
        return distribute_tensor(toy.orthogonalize(momentum.full_tensor()), *layout)


def plain(seed: int) -> None:
    toy.train_plainly(seed, muon=True)


def fast(seed: int, broken: bool) -> None:
    model = toy.Model(seed)
    plan = {"blocks.*.mlp.up": ColwiseParallel(), "blocks.*.mlp.down": RowwiseParallel()}
    parallelize_module(model, toy.mesh(), plan)
    optimizer = ShardedMuon(model, broken)
    for step in range(toy.UPDATES):
        toy.loss(model, toy.documents(seed, step)).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast, distributed=True)
