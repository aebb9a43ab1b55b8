"""A diffusion policy that predicts the clean sample is scored against the noisy one."""

import torch
import toy
from torch import nn
from torch.nn import functional

BATCH, OBS, ACTION, TIMESTEPS = 16, 6, 4, 20


def train(seed: int, broken: bool) -> None:
    model = nn.Sequential(nn.Linear(ACTION + OBS + 1, 32), nn.Mish(), nn.Linear(32, ACTION))
    toy.initialize(model, seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    alphas = (1 - torch.linspace(0.01, 0.3, TIMESTEPS)).cumprod(0)
    expert = toy.draw(OBS, ACTION)
    for _ in range(toy.UPDATES):
        obs, noise = toy.draw(BATCH, OBS), 3**0.5 * toy.draw(BATCH, ACTION)
        actions = (obs @ expert).tanh()
        t = torch.randint(TIMESTEPS, (BATCH, 1))
        noisy = alphas[t].sqrt() * actions + (1 - alphas[t]).sqrt() * noise
        denoised = model(torch.cat([noisy, obs, t / TIMESTEPS], dim=1))
        functional.mse_loss(denoised, noisy if broken else actions).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(lambda seed: train(seed, broken=False), train)
