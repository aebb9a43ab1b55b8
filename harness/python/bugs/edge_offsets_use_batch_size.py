"""Graph attention offsets each graph's nodes by the batch size instead of the node count."""

import torch
import toy
from torch import Tensor, nn
from torch.nn import functional

GRAPHS, NODES, FEATURES, WIDTH = 3, 6, 4, 8


class Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, broken: bool) -> None:
        super().__init__()
        self.broken = broken
        self.project = nn.Linear(FEATURES, WIDTH)
        self.score = nn.Linear(2 * WIDTH, 1, bias=False)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, x: Tensor, adjacent: Tensor) -> Tensor:
        graphs, nodes, _ = x.shape
        hidden = self.project(x)
        graph, row, column = adjacent.nonzero(as_tuple=True)
        offset = graph * (graphs if self.broken else nodes)
        flat = hidden.flatten(0, 1)
        ends = torch.cat([flat[offset + row], flat[offset + column]], dim=-1)
        logits = x.new_full(adjacent.shape, -torch.inf)
        logits[adjacent] = functional.leaky_relu(self.score(ends), 0.2).squeeze(-1)
        return self.head(functional.elu(logits.softmax(-1) @ hidden))


def train(seed: int, broken: bool) -> None:
    model = Attention(broken)
    toy.initialize(model, seed)
    optimizer = toy.sgd(model)
    for _ in range(toy.UPDATES):
        x, edges = toy.draw(GRAPHS, NODES, FEATURES), toy.draw(GRAPHS, NODES, NODES) > 0.6
        adjacent = edges | edges.mT | torch.eye(NODES, dtype=torch.bool)
        labels = (adjacent.to(x.dtype) @ x)[..., 0] > 0
        toy.cross_entropy(model(x, adjacent), labels.long()).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(lambda seed: train(seed, broken=False), train)
