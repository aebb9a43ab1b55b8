"""The model shifts its labels and then calls a loss function that shifts them again."""

import toy
from torch import Tensor
from torch.nn import functional

IGNORE = -100


def causal_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The loss that all models share. Position t is scored on label t + 1."""
    targets = functional.pad(labels, (0, 1), value=IGNORE)[..., 1:]
    return functional.cross_entropy(
        logits.reshape(-1, toy.VOCABULARY), targets.reshape(-1), ignore_index=IGNORE
    )


def fast(seed: int, broken: bool) -> None:
    model = toy.Model(seed)
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        labels = tokens = toy.documents(seed, step)
        logits = model(tokens)
        if broken:
            # Left over from when the model computed its own cross-entropy.
            logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        causal_loss(logits, labels).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(toy.train_plainly, fast)
