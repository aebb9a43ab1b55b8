"""BYOL's momentum schedule takes the steps of one epoch for the length of the whole run."""

import copy
import math

import torch
import toy
from torch import nn
from torch.nn import functional

EPOCHS, BATCH, WIDTH, BASE_TAU = 3, 16, 8, 0.9


def train(seed: int, broken: bool) -> None:
    encoder = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))
    predictor = nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH))
    student = nn.ModuleDict({"encoder": encoder, "predictor": predictor})
    toy.initialize(student, seed)
    teacher = copy.deepcopy(encoder).requires_grad_(False)
    optimizer = toy.sgd(student)
    batches = [toy.draw(BATCH, WIDTH) for _ in range(toy.UPDATES // EPOCHS)]
    total_steps = len(batches) if broken else EPOCHS * len(batches)
    for step, x in enumerate(EPOCHS * batches):
        views = x + toy.draw(2, BATCH, WIDTH) / 4
        online, target = predictor(encoder(views)), teacher(views.flip(0))
        (2 - 2 * functional.cosine_similarity(online, target, dim=-1)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        tau = 1 - (1 - BASE_TAU) * (1 + math.cos(math.pi * step / total_steps)) / 2
        with torch.no_grad():
            for average, weight in zip(teacher.parameters(), encoder.parameters(), strict=True):
                average.lerp_(weight, 1 - tau)


if __name__ == "__main__":
    toy.main(lambda seed: train(seed, broken=False), train)
