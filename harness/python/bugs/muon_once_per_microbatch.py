"""Muon's momentum and orthogonalization run for each micro-batch instead of each update."""

import functools

import torch
import toy

MICRO_BATCHES = 2


class EagerMuon(toy.Muon):
    """Works out a matrix's update as soon as a gradient arrives, and averages the updates."""

    def __init__(self, model: toy.Model) -> None:
        super().__init__(model)
        self.pending: dict[torch.Tensor, torch.Tensor] = {}
        for weight in self.param_groups[0]["params"]:
            weight.register_hook(functools.partial(self.receive, weight))

    def receive(self, weight: torch.Tensor, gradient: torch.Tensor) -> None:
        update = toy.orthogonalize(self.advance_momentum(weight, gradient))
        self.pending[weight] = self.pending.get(weight, 0) + update / MICRO_BATCHES

    def matrix_update(self, weight: torch.Tensor) -> torch.Tensor:
        return self.pending.pop(weight)


def plain(seed: int) -> None:
    toy.train_plainly(seed, muon=True)


def fast(seed: int, broken: bool) -> None:
    model = toy.Model(seed)
    # Broken: a gradient arrives with every micro-batch, and each is orthogonalized alone.
    optimizer = EagerMuon(model) if broken else toy.Muon(model)
    for step in range(toy.UPDATES):
        for tokens in toy.documents(seed, step).chunk(MICRO_BATCHES):
            (toy.loss(model, tokens) / MICRO_BATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast)
