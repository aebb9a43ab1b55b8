"""A chunked loss labels each rank's part of a gradient as the whole gradient."""

import torch
import toy
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module


def plain(seed: int) -> None:
    toy.train_plainly(seed)


def fast(seed: int, broken: bool) -> None:
    mesh = toy.mesh()
    model = toy.Model(seed)
    parallelize_module(model, mesh, {"head": ColwiseParallel(output_layouts=Replicate())})
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        tokens = toy.documents(seed, step)
        hidden = DTensor.from_local(model(tokens[:, :-1], head=False), mesh, [Replicate()])

        # The head and the loss run on half of the positions at a time, to save memory.
        chunks = [chunk.detach().requires_grad_() for chunk in hidden.chunk(2, dim=1)]
        for chunk, targets in zip(chunks, tokens[:, 1:].chunk(2, dim=1), strict=True):
            (toy.cross_entropy(model.head(chunk), targets) / 2).backward()
        gradient = torch.cat([chunk.grad.to_local() for chunk in chunks], dim=1)

        # Each rank has one term of a sum, from its half of the vocabulary.
        # Broken: labelled as replicated, like the activations, the terms are never added.
        placements = hidden.placements if broken else chunks[0].grad.placements
        hidden.backward(DTensor.from_local(gradient, mesh, placements))
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast, distributed=True)
