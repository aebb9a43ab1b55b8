"""Predictions of shape [batch, 1] broadcast against [batch] targets in a squared error."""

import torch
import toy
from torch import Tensor, nn

BATCH, CHANNELS, LENGTH = 12, 2, 20


def draw(*shape: int) -> Tensor:
    """Uniform on [-1, 1]. Drawn as integers, so that fp32 and fp64 get the same values."""
    return torch.randint(-256, 257, shape) / 256


def initialize(model: nn.Module, seed: int) -> None:
    torch.manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(draw(*weight.shape) / 4)


def train(seed: int, broken: bool) -> None:
    model = nn.Sequential(
        nn.Conv1d(CHANNELS, 8, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 1)
    )
    initialize(model, seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    criterion = nn.MSELoss()
    for _ in range(toy.UPDATES):
        levels = 1 + draw(BATCH)
        series = levels[:, None, None] + draw(BATCH, CHANNELS, LENGTH) / 4
        predictions = model(series)
        criterion(predictions if broken else predictions.squeeze(-1), levels).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(lambda seed: train(seed, broken=False), train)
