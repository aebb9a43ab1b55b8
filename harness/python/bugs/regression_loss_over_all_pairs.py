"""Predictions of shape [batch, 1] broadcast against [batch] targets in a squared error."""

import torch
import toy
from torch import nn

BATCH, CHANNELS, LENGTH = 12, 2, 20


def train(seed: int, broken: bool) -> None:
    model = nn.Sequential(
        nn.Conv1d(CHANNELS, 8, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 1)
    )
    toy.initialize(model, seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    criterion = nn.MSELoss()
    for _ in range(toy.UPDATES):
        levels = 1 + toy.draw(BATCH)
        series = levels[:, None, None] + toy.draw(BATCH, CHANNELS, LENGTH) / 4
        predictions = model(series)
        criterion(predictions if broken else predictions.squeeze(-1), levels).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(lambda seed: train(seed, broken=False), train)
