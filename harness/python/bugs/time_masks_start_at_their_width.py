"""SpecAugment uses each time mask's width as its start, so only early frames are masked."""

import torch
import toy
from torch import Tensor, nn
from torch.nn import functional

BATCH, MELS, FRAMES, LETTERS, MASKS, MAX_WIDTH = 4, 8, 40, 6, 2, 5


def mask_time(features: Tensor, broken: bool) -> Tensor:
    all_starts, all_widths = [], []
    for _ in features:
        all_starts.append(torch.randint(FRAMES - MAX_WIDTH, (MASKS, 1)))
        all_widths.append(torch.randint(1, MAX_WIDTH + 1, (MASKS, 1)))
    widths = torch.stack(all_widths)
    starts = torch.stack(all_widths if broken else all_starts)
    frames = torch.arange(FRAMES)
    hidden = ((frames >= starts) & (frames < starts + widths)).any(dim=1, keepdim=True)
    return features.masked_fill(hidden, 0)


def train(seed: int, broken: bool) -> None:
    model = nn.Sequential(nn.Conv1d(MELS, 16, 3, padding=1), nn.GELU(), nn.Conv1d(16, LETTERS, 1))
    toy.initialize(model, seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(toy.UPDATES):
        features, text = toy.draw(BATCH, MELS, FRAMES), torch.randint(1, LETTERS, (BATCH, 5))
        log_probs = model(mask_time(features, broken)).permute(2, 0, 1).log_softmax(-1)
        functional.ctc_loss(log_probs, text, [FRAMES] * BATCH, [5] * BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(lambda seed: train(seed, broken=False), train)
