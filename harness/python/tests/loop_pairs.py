"""Seeded pairs of training loops: a plain one, and a faster way to the same, perhaps with a fault.

As a program, `loop_pairs.py SEED COUNT` counts the verdicts of `check --base` on random pairs.
"""

import copy
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch
from forked import check_by_base, check_by_base_thoroughly
from torch import nn
from torch.nn import functional
from unattended import describe

CLASSES, WIDTH, ROWS, LENGTH = 23, 24, 8, 9


class Transformer(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused = fused
        self.embed, self.norm = nn.Embedding(CLASSES, WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.gain, self.head = nn.Parameter(torch.ones(())), nn.Linear(WIDTH, CLASSES)

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        if self.fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = torch.ones(ids.shape[1], ids.shape[1]).triu(1).bool()
            mixed = (q @ k.mT / WIDTH**0.5).masked_fill(future, -torch.inf).softmax(-1) @ v
        x = x + self.out(mixed)
        return self.head(x + self.gain * self.down(functional.gelu(self.up(x))))


class Recurrent(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.gru, self.head = nn.GRU(CLASSES, WIDTH, batch_first=True), nn.Linear(WIDTH, CLASSES)

    def forward(self, rows):
        return self.head(self.gru(rows)[0])


class Convolution(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(CLASSES, WIDTH, 3, padding=1),
            nn.GroupNorm(2, WIDTH),
            nn.SiLU(),
            nn.Dropout(0.1),
            nn.Conv1d(WIDTH, CLASSES, 1),
        )

    def forward(self, rows):
        return self.layers(rows.mT).mT


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in (one for one in group["params"] if one.grad is not None):
                mean = self.state[each].setdefault("mean", torch.zeros_like(each))
                each.sub_(mean.lerp(each.grad, 0.1).sign(), alpha=group["lr"])
                mean.lerp_(each.grad, 0.01)


def muon_and_adamw(parameters, lr, **_):
    matrices = [each for each in parameters if each.dim() == 2]
    others = [each for each in parameters if each.dim() != 2]
    return [torch.optim.AdamW(others, lr), *([torch.optim.Muon(matrices, lr)] if matrices else [])]


MODELS = {"transformer": Transformer, "recurrent": Recurrent, "convolution": Convolution}
OPTIMIZERS = {
    "adamw": lambda each, lr, fast: [torch.optim.AdamW(each, lr, fused=fast)],
    "sgd": lambda each, lr, fast: [torch.optim.SGD(each, lr, 0.9, foreach=fast)],
    "rmsprop": lambda each, lr, fast: [torch.optim.RMSprop(each, lr, foreach=fast)],
    "adafactor": lambda each, lr, fast: [torch.optim.Adafactor(each, lr, eps=(1e-7, 1e-3))],
    "lion": lambda each, lr, fast: [Lion(each, lr)],
    "muon": muon_and_adamw,
}
LOSSES = ("cross-entropy", "policy", "preference", "distillation")
PRECISIONS = ("fp32", "autocast", "bf16", "fp16")
FAULTS = {
    "not-divided": "gradient",
    "one-tensor": "gradient",
    "stale-batch": "data",
    "rate": "update",
    "left-out": "update",
}


@dataclass(frozen=True)
class Loop:
    seed: int = 0
    model: str = "transformer"
    loss: str = "cross-entropy"
    optimizer: str = "adamw"
    clip: str = ""  # "torch", "own", or not at all
    max_norm: float = 0.1
    # How head differs.
    fast: bool = False
    micro_batches: int = 1
    divides_later: bool = False
    precision: str = "fp32"
    fault: str = ""

    def plain(self, **changes):
        return replace(
            self,
            fast=False,
            micro_batches=1,
            divides_later=False,
            precision="fp32",
            fault="",
            **changes,
        )


def summed_loss(loop, call, models, inputs, targets, rewards):
    """Over the rows."""

    def log_probs(model):
        return call(model, inputs).log_softmax(-1)

    def chosen(all_log_probs):
        return all_log_probs.gather(-1, targets[..., None])[..., 0]

    if loop.loss == "cross-entropy":
        return -chosen(log_probs(models[0])).mean(1).sum()
    with torch.no_grad():
        theirs = log_probs(models[1])
    ours = log_probs(models[0])
    if loop.loss == "distillation":
        teacher = theirs.roll(1, -1)
        return (teacher.exp() * (teacher - ours)).sum(-1).mean(1).sum()
    change = chosen(ours) - chosen(theirs)
    if loop.loss == "policy":
        return (-change.exp() * rewards[:, None] + 0.1 * change.square()).mean(1).sum()
    margins = change.sum(1).view(-1, 2).diff()
    return -2 * functional.logsigmoid(0.5 * margins).sum()


def train(loop):
    torch.manual_seed(loop.seed)
    model = MODELS[loop.model](loop.fast)
    if loop.precision == "bf16":
        model.bfloat16()
    models = (model, copy.deepcopy(model).requires_grad_(False))
    trained = list(model.parameters())[: -1 if loop.fault == "left-out" else None]
    optimizers = OPTIMIZERS[loop.optimizer](trained, 0.01, fast=loop.fast)
    scaler = torch.amp.GradScaler("cpu", 1024, enabled=loop.precision == "fp16")
    narrow = {"autocast": torch.bfloat16, "fp16": torch.float16}.get(loop.precision)

    def call(module, inputs):
        with torch.autocast("cpu", narrow, enabled=narrow is not None):
            matching = inputs.bfloat16() if loop.precision == "bf16" else inputs
            return module(matching if inputs.is_floating_point() else inputs).float()

    data = torch.Generator().manual_seed(loop.seed + 1)
    for step in range(5):
        if step == 0 or loop.fault != "stale-batch":
            targets = torch.randint(CLASSES, (ROWS, LENGTH), generator=data)
            inputs = torch.randn(ROWS, LENGTH, CLASSES, generator=data)
            inputs = targets.roll(1, 1) if loop.model == "transformer" else inputs
            rewards = torch.randn(ROWS, generator=data)
        for part in zip(
            *(each.chunk(loop.micro_batches) for each in (inputs, targets, rewards)), strict=True
        ):
            rows = len(part[0]) if loop.fault == "not-divided" or loop.divides_later else ROWS
            scaler.scale(summed_loss(loop, call, models, *part) / rows).backward()
        for each in optimizers:
            scaler.unscale_(each)
        finish_gradient(loop, [each.grad for each in trained], trained)
        for each in optimizers:
            each.param_groups[0]["lr"] = 0.01 / (step + 1 + (loop.fault == "rate"))
            scaler.step(each)
        scaler.update()
        model.zero_grad()


def finish_gradient(loop, gradients, trained):
    if loop.divides_later and loop.fault != "not-divided":
        torch._foreach_div_(gradients, loop.micro_batches)
    if loop.fault == "one-tensor":
        max(gradients, key=torch.norm).mul_(1.5)
    if loop.clip == "torch":
        nn.utils.clip_grad_norm_(trained, loop.max_norm)
    elif loop.clip == "own":
        norm = torch.stack([each.float().norm() for each in gradients]).norm()
        torch._foreach_mul_(gradients, float((loop.max_norm / (norm + 1e-6)).clamp(max=1)))


def check_pair(head, base=None, **given):
    return check_by_base(partial(train, head), partial(train, base or head.plain()), **given)


def check_pair_thoroughly(head, base):
    return check_by_base_thoroughly(partial(train, head), partial(train, base))


def is_wrong(head, result):
    """Whether the verdict is not the one that is due."""
    due = {"fail" if head.fault else "pass"}
    # Dividing and clipping in one's own code hides the divisor. A fault elsewhere may still show.
    if head.clip == "own" and head.divides_later and head.fault != "not-divided":
        due.add("incomplete")
    return result["verdict"] not in due


def random_pair(draw, faulty):
    """The corpus holds some of these by their seeds, so draw anything new last."""
    clips = draw.random() < 0.5
    head = Loop(
        seed=draw.randrange(2**31),
        model=draw.choice(list(MODELS)),
        loss=draw.choice(LOSSES),
        optimizer=draw.choice(list(OPTIMIZERS)),
        clip=draw.choice(("torch", "own")) * clips,
        fast=True,
        micro_batches=draw.choice((2, 4)),
        divides_later=draw.random() < 0.3,
        precision=draw.choice(PRECISIONS),
        fault=draw.choice(list(FAULTS)) * faulty,
    )
    return head, head.plain(clip=draw.choice(("torch", "own")) * clips)


def measure(seed, count):
    draw, tally, wrong = random.Random(seed), Counter(), 0
    pairs = [random_pair(draw, faulty=number % 4 == 3) for number in range(count)]

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda pair: check_pair_thoroughly(*pair), pairs)
        for (head, base), result in zip(pairs, results, strict=True):
            tally["faulty" if head.fault else "correct", head.precision, result["verdict"]] += 1
            if is_wrong(head, result):
                wrong += 1
                print("WRONG", head, f"base clips: {base.clip}", describe(result), flush=True)
    for key, number in sorted(tally.items()):
        print(*key, number)
    print(wrong, "wrong")
    return wrong > 0


if __name__ == "__main__":
    import loop_pairs  # so that the loops can be pickled

    sys.exit(loop_pairs.measure(sys.argv[1], int(sys.argv[2])))
