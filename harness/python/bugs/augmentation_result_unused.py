"""A speech recipe augments the waveform after it has taken the features, to no effect."""

import torch
import toy
from torch import Tensor, nn
from torch.nn import functional

BATCH, SAMPLES, WINDOW, LETTERS = 4, 512, 16, 6


def augment(signal: Tensor) -> Tensor:
    """Zeroes a random fifth of the last dimension, which is time."""
    length = signal.shape[-1]
    start = torch.randint(1024, ()) * (length - length // 5) // 1024
    time = torch.arange(length)
    return signal.masked_fill((time >= start) & (time < start + length // 5), 0)


def train(seed: int, broken: bool) -> None:
    bins = WINDOW // 2 + 1
    model = nn.Sequential(nn.Conv1d(bins, 16, 3, padding=1), nn.GELU(), nn.Conv1d(16, LETTERS, 1))
    toy.initialize(model, seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(toy.UPDATES):
        waves, text = toy.draw(BATCH, SAMPLES), torch.randint(1, LETTERS, (BATCH, 5))
        features = torch.fft.rfft(waves.view(BATCH, -1, WINDOW)).abs().log1p().transpose(1, 2)
        if broken:
            waves = augment(waves)
        else:
            features = augment(features)
        log_probs = model(features).permute(2, 0, 1).log_softmax(-1)
        functional.ctc_loss(log_probs, text, [len(log_probs)] * BATCH, [5] * BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(lambda seed: train(seed, broken=False), train)
