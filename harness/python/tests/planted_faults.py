"""One fault of a chosen kind, place and size, in a small model with scaled branches."""

import random
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from unattended import check_function

KINDS = ("forward", "offset", "backward", "hook", "edit", "loss", "update")


@dataclass(frozen=True)
class Fault:
    kind: str
    blocks: tuple[int, ...] = (0,)  # that have it
    sign: int = 1  # the factor is 1 + sign * size
    narrow: bool = True  # under bf16 autocast
    frozen: bool = False  # all before the activations is
    tensor: int = 0


def draw(seed, kind):
    rng = random.Random(f"{seed}/{kind}")
    return Fault(
        kind,
        blocks=rng.choice([(0,), (1,), (0, 1)]),
        sign=1 if kind == "loss" else rng.choice([1, -1]),  # a negative loss may be a reward
        narrow=rng.random() < 0.75,
        frozen=kind in ("forward", "offset") and rng.random() < 0.5,
        tensor=rng.randrange(100),
    )


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.save_for_backward(x)
        context.factor = factor
        return x.tanh()

    @staticmethod
    def backward(context, d_out):
        (x,) = context.saved_tensors
        return (context.factor * d_out * (1 - x.float().tanh() ** 2)).to(x.dtype), None


class Activation(nn.Module):
    factor, offset, backward_factor = 1, 0, None

    def forward(self, x):
        y = x.tanh() if self.backward_factor is None else Tanh.apply(x, self.backward_factor)
        return y * self.factor + self.offset


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.up, self.act, self.scale = nn.Linear(12, 12), Activation(), scale

    def forward(self, x):
        return x + self.scale * self.act(self.up(x))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(23, 12), nn.Linear(12, 23)
        self.blocks = nn.Sequential(Block(1e-3), Block(1e-4))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def train(fault, size, change=lambda model: None):
    torch.manual_seed(0)
    model = Branching()
    change(model)

    def factor(kind):
        return 1 + fault.sign * size * (fault.kind == kind)

    for each in (model.blocks[number].act for number in fault.blocks):
        each.factor, each.offset = factor("forward"), factor("offset") - 1
        each.backward_factor = factor("backward") if fault.kind == "backward" else None
    for each in (model.embed, model.blocks):
        each.requires_grad_(not fault.frozen)
    tensors = [each for each in model.parameters() if each.requires_grad]
    wrong, optimizer = tensors[fault.tensor % len(tensors)], torch.optim.AdamW(tensors, 0.01)
    if fault.kind == "hook":
        wrong.register_hook(lambda gradient: gradient * factor("hook"))
    if fault.kind == "update":
        before = wrong.detach().clone()
        optimizer.register_step_pre_hook(lambda *_: (before.copy_(wrong.data), None)[1])
        optimizer.register_step_post_hook(lambda *_: wrong.data.lerp_(before, 1 - factor("update")))
    for batches in torch.randint(23, (2, 2, 4, 9)):
        for text in batches:
            with torch.autocast("cpu", enabled=fault.narrow):
                logits = model(text[:, :-1])
            loss = functional.cross_entropy(logits.float().mT, text[:, 1:])
            (loss * factor("loss") / 2).backward()
        if fault.kind == "edit":
            wrong.grad *= factor("edit")
        optimizer.step()
        optimizer.zero_grad()


def check(fault, size, weighting="token", **more):
    """Without a `weighting`, a multiple of the mean is a legal loss."""
    given = {"reference": f"{__file__}:Branching", "weighting": weighting}
    return check_function(partial(train, fault, size, **more), steps=2, **given)
