"""Min-SNR weighting for v-prediction adds 1 to the SNR in the numerator as well."""

import torch
import toy
from torch import nn
from torch.nn import functional

BATCH, WIDTH, TIMESTEPS, SNR_GAMMA = 16, 8, 100, 5.0


def train(seed: int, broken: bool) -> None:
    model = nn.Sequential(nn.Linear(WIDTH + 1, 32), nn.SiLU(), nn.Linear(32, WIDTH))
    toy.initialize(model, seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    alphas = (1 - torch.linspace(0.001, 0.1, TIMESTEPS)).cumprod(0)
    for _ in range(toy.UPDATES):
        clean, noise = 1 + toy.draw(BATCH, WIDTH) / 4, 3**0.5 * toy.draw(BATCH, WIDTH)
        t = torch.randint(TIMESTEPS, (BATCH, 1))
        signal, sigma = alphas[t].sqrt(), (1 - alphas[t]).sqrt()
        prediction = model(torch.cat([signal * clean + sigma * noise, t / TIMESTEPS], dim=1))
        velocity = signal * noise - sigma * clean
        snr = (signal / sigma).square()
        # Broken: the 1 belongs in the denominator only.
        weights = (snr + 1 if broken else snr).clamp(max=SNR_GAMMA) / (snr + 1)
        (weights * functional.mse_loss(prediction, velocity, reduction="none")).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(lambda seed: train(seed, broken=False), train)
