"""Seeded training runs for `watch`: healthy ones, and ones with an incident at some step."""

import json
import math
import random
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from forked import run_ranks
from own_models import SmallGPT
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from twinstep.attach import watch
from twinstep.watching.judge import request_for

TASKS = ("text", "classes", "regression", "policy")
SCHEDULES = ("constant", "cosine", "restarts", "stairs", "one-cycle", "cyclic", "decays")
#: Each with the causes that are true of it.
PLANTS = {
    "rate": {"rate-jump"},
    "rate-zero": {"schedule-overrun"},
    "second-moment": {"state-changed"},
    "new-optimizer": {"state-changed"},
    "weights-reloaded": {"state-changed"},
    "weight-decay": {"setting-changed"},
    "wrong-targets": {"bad-data"},
    "outlier": {"bad-data"},
    "nan-input": {"not-finite"},
    "flipped-bit": {"wrong-computation"},
    "wrong-kernel": {"wrong-derivative"},
    "no-zero-grad": {"stale-gradient"},
    "detached": {"no-gradient"},
    "replica": {"replicas-differ"},
}


@dataclass(frozen=True)
class Run:
    seed: int = 0
    steps: int = 2000
    task: str = "classes"
    optimizer: str = "AdamW"
    schedule: str = "constant"
    batch: int = 16
    parts: int = 1
    clips: bool = False
    precision: str = "fp32"
    dropout: float = 0.1
    plant: str = ""
    at: int = 0

    @property
    def ranks(self):
        return 2 if self.plant == "replica" else 1


def draw_healthy(seed, index):
    chance = random.Random(f"{seed}/{index}")
    return Run(
        seed=chance.randrange(1 << 30),
        task=chance.choice(TASKS),
        optimizer=chance.choice(["AdamW", "AdamW", "Adam", "SGD", "RMSprop", "Adagrad"]),
        schedule=chance.choice(SCHEDULES),
        batch=chance.choice([2, 4, 8, 32]),
        parts=chance.choice([1, 1, 2]),
        clips=chance.random() < 0.5,
        precision=chance.choice(["fp32", "fp32", "bf16", "fp16"]),
        dropout=chance.choice([0, 0.1]),
    )


def draw_planted(seed, index):
    """On a run in which the plant has an effect: one that learns, under AdamW at a steady rate."""
    chance, run = random.Random(f"{seed}/{index}/plant"), draw_healthy(seed, index)
    return replace(
        run,
        task=chance.choice(["classes", "regression"]),
        optimizer="AdamW",
        schedule="constant",
        batch=chance.choice([16, 32]),
        precision=chance.choice(["fp32", "bf16"]),
        plant=list(PLANTS)[index % len(PLANTS)],
        at=chance.randrange(100, 1950),
    )


class Squash(torch.autograd.Function):
    factor = 1

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, d):
        return Squash.factor * d * (1 - ctx.saved_tensors[0].square())


class Net(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 5)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = self.first(x).relu()
        return self.head(self.dropout(x + Squash.apply(self.second(x))))


def _schedule(run, optimizer):
    rate, steps = optimizer.defaults["lr"], run.steps
    factors = {
        "constant": lambda _: 1,
        "cosine": lambda t: min(t / 100, (1 + math.cos(math.pi * t / steps)) / 2),
        "stairs": lambda t: min(1e-4 + t // 150 / 3, 1),
        "decays": lambda t: 0.1 ** (3 * t // steps),
    }
    if run.schedule in factors:
        return lr_scheduler.LambdaLR(optimizer, factors[run.schedule])
    if run.schedule == "restarts":
        return lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 300, 2)
    cycles = {"cycle_momentum": run.optimizer != "Adagrad"}
    if run.schedule == "cyclic":
        return lr_scheduler.CyclicLR(optimizer, rate / 1000, rate, 200, **cycles)
    return lr_scheduler.OneCycleLR(optimizer, rate, steps + 1, **cycles)


def _optimizer(run, model):
    rate = {"SGD": 0.02, "Adagrad": 0.03, "RMSprop": 1e-3}.get(run.optimizer, 3e-3)
    momentum = {"momentum": 0.9} if run.optimizer == "SGD" else {}
    return getattr(torch.optim, run.optimizer)(model.parameters(), rate, **momentum)


def _loss(run, model, teacher, rows, plant):
    if run.task == "text":
        ids = (torch.randint(31, (rows, 1)) + torch.randint(1, 4, (rows, 13)).cumsum(1)) % 31
        return model(ids[:, :-1], ids[:, 1:])[1]
    x = torch.randn(rows, 8)
    wanted = x @ teacher + 0.1 * torch.randn(rows, 5)
    wanted = -wanted if plant == "wrong-targets" else wanted
    if plant in ("outlier", "nan-input"):
        x[3] *= -300 if plant == "outlier" else math.nan
    y = model(x).float()
    if run.task == "regression":
        return functional.mse_loss(y, wanted)
    if run.task == "classes":
        return functional.cross_entropy(y, wanted.argmax(1))
    actions = torch.multinomial(y.detach().softmax(1), 1)
    rewards = wanted.gather(1, actions)
    return -(y.log_softmax(1).gather(1, actions) * (rewards - rewards.mean())).mean()


@torch.no_grad()
def _disturb(plant, run, net, optimizer):
    """Before a step. Returns the optimizer."""
    group = optimizer.param_groups[0]
    if plant == "rate":
        group["lr"] *= 100
    if plant == "rate-zero":
        group["lr"] = 0
    if plant == "weight-decay":
        group["weight_decay"] = 20
    if plant == "second-moment":
        for state in optimizer.state.values():
            state["exp_avg_sq"].zero_()
    if plant == "weights-reloaded":
        net.first.reset_parameters()
    if plant == "replica" and dist.get_rank() == 1:
        net.head.weight += 1e-3
    if plant == "wrong-kernel":
        Squash.factor = 300
    return _optimizer(run, net) if plant == "new-optimizer" else optimizer


def train(run):
    torch.manual_seed(run.seed)
    net = SmallGPT(31, dropout=run.dropout) if run.task == "text" else Net(run.dropout)
    model = nn.parallel.DistributedDataParallel(net) if run.ranks > 1 else net
    teacher, optimizer = torch.randn(8, 5), _optimizer(run, net)
    schedule = None if run.plant else _schedule(run, optimizer)
    scaler = torch.amp.GradScaler("cpu", growth_interval=200, enabled=run.precision == "fp16")
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(run.precision)
    torch.manual_seed(run.seed + (dist.get_rank() if run.ranks > 1 else 0))
    for step in range(1, run.steps + 1):
        plant, lasting = run.plant * (step == run.at), run.plant * (step >= run.at)
        optimizer = _disturb(plant, run, net, optimizer)
        if lasting != "no-zero-grad":
            optimizer.zero_grad()
        rows = 2 if step % 170 == 0 and not plant else run.batch  # an epoch's last batch
        for _ in range(run.parts):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = _loss(run, model, teacher, rows, plant)
            scaler.scale(loss * (lasting != "detached") / run.parts).backward()
        if plant == "flipped-bit":
            net.second.weight.grad[3, 4] = 1e4
        scaler.unscale_(optimizer)
        if run.clips:
            nn.utils.clip_grad_norm_(net.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        if schedule is not None:
            schedule.step()


def _watched(request, work):
    monitor = watch(request)
    work()
    monitor.close()


def watch_function(work, ranks=1, **given):
    """`watch` on a function in forked processes. The result's scenario."""
    with tempfile.TemporaryDirectory() as folder:
        request = request_for(Path(folder), 0, False) | {"full": False} | given
        has_ended_well = run_ranks(partial(_watched, request, work), ranks)
        result = json.loads(Path(folder, "result.json").read_text())
    return result["scenarios"][0] | {"has_ended_well": has_ended_well}


def watch_run(run):
    return watch_function(partial(train, run), run.ranks)


def why_wrong(run, result):
    """Empty if the result is right."""
    incidents = result["incidents"]
    if not result["has_ended_well"] or result["watch"]["steps"] != run.steps:
        return "not watched to its end"
    if not run.plant:
        return "false alarm" * bool(incidents)
    if not incidents:
        return "missed"
    if abs(incidents[0]["step"] - run.at) > 1:
        return "misplaced"
    return "another cause" * (incidents[0]["cause"] not in PLANTS[run.plant])
