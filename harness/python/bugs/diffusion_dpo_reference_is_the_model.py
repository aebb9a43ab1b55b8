"""Diffusion DPO uses the model that it trains as its own reference."""

import copy

import torch
import toy
from torch import Tensor, nn
from torch.nn import functional

PAIRS, WIDTH, TIMESTEPS, BETA = 8, 8, 100, 10.0


def margin(model: nn.Module, inputs: Tensor, noise: Tensor) -> Tensor:
    """The denoising error on each preferred sample, less that on its rejected partner."""
    preferred, rejected = (model(inputs) - noise).square().mean(-1).chunk(2)
    return preferred - rejected


def train(seed: int, broken: bool) -> None:
    model = nn.Sequential(nn.Linear(WIDTH + 1, 32), nn.SiLU(), nn.Linear(32, WIDTH))
    toy.initialize(model, seed)
    reference = model if broken else copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    alphas = (1 - torch.linspace(0.001, 0.1, TIMESTEPS)).cumprod(0)
    for _ in range(toy.UPDATES):
        clean = torch.cat([toy.draw(PAIRS, WIDTH) / 4, 2 * toy.draw(PAIRS, WIDTH)])
        noise = 3**0.5 * toy.draw(PAIRS, WIDTH).repeat(2, 1)
        t = torch.randint(TIMESTEPS, (PAIRS, 1)).repeat(2, 1)
        noisy = alphas[t].sqrt() * clean + (1 - alphas[t]).sqrt() * noise
        inputs = torch.cat([noisy, t / TIMESTEPS], dim=1)
        with torch.no_grad():
            baseline = margin(reference, inputs, noise)
        (-functional.logsigmoid(BETA * (baseline - margin(model, inputs, noise)))).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(lambda seed: train(seed, broken=False), train)
