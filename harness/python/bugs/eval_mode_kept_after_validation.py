"""Validation leaves a segmentation model in eval mode, so it trains on without dropout."""

import torch
import toy
from torch import Tensor, nn
from torch.nn import functional

EPOCHS, VALIDATE_EVERY = 2, 2


def batch() -> tuple[Tensor, Tensor]:
    """Images, and as each pixel's class its brightest channel."""
    images = toy.draw(4, 3, 8, 8)
    return images, images.argmax(dim=1)


def validate(model: nn.Module, images: Tensor, masks: Tensor) -> float:
    model.eval()
    with torch.no_grad():
        return float(functional.cross_entropy(model(images), masks))


def train(seed: int, broken: bool) -> None:
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Dropout2d(0.5), nn.Conv2d(16, 3, 1)
    )
    toy.initialize(model, seed)
    optimizer = toy.sgd(model)
    held_out, batches = batch(), [batch() for _ in range(toy.UPDATES // EPOCHS)]
    for epoch in range(EPOCHS):
        model.train()
        for step, (images, masks) in enumerate(batches, start=epoch * len(batches) + 1):
            functional.cross_entropy(model(images), masks).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % VALIDATE_EVERY == 0:
                print(f"update {step}: validation loss {validate(model, *held_out):.4f}")
                if not broken:
                    model.train()


if __name__ == "__main__":
    toy.main(lambda seed: train(seed, broken=False), train)
