"""Trains either side of a seeded pair of loops, and commits its fault."""

import copy
import random
from functools import partial

import torch
from loop_losses import OBJECTIVES, Feedback, Objective
from loop_networks import NETWORKS, Network
from loop_optimizers import BY_HAND, UPDATES, Lion, MasterWeights
from loop_training import moves_since
from torch import nn
from torch.nn import functional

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
# Of PyTorch's, those that do what an update of `loop_optimizers` does.
STOCK_UPDATES = {
    "stock-adamw": partial(torch.optim.AdamW, betas=(0.8, 0.95), weight_decay=0.1),
    "stock-momentum": lambda weights, lr: torch.optim.SGD(weights, 2 * lr, 0.9),
}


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


class UsualLoss(Objective):
    """`summed_loss`."""

    def build_players(self, build):
        model = build()
        self.frozen = copy.deepcopy(model).requires_grad_(False)
        return [[model]]

    def loss(self, call, batch, reduction, turn):
        data = (batch[key] for key in ("inputs", "targets", "rewards"))
        total = summed_loss(self.loop, call, (self.model, self.frozen), *data)
        return total / self.count(batch) if reduction == "mean" else total


def build_model(loop, inputs=CLASSES, outputs=CLASSES):
    if loop.model in NETWORKS:
        model = Network(loop.model, inputs, outputs, loop.draws, "own-activation" in loop.habits)
    else:
        model = MODELS[loop.model](loop.fast)
    return model.bfloat16() if loop.precision == "bf16" else model


def build_optimizers(loop, weights):
    if loop.optimizer in OPTIMIZERS:
        return OPTIMIZERS[loop.optimizer](weights, loop.lr, fast=loop.fast)
    optimizer = (UPDATES | STOCK_UPDATES)[loop.optimizer](weights, loop.lr)
    if loop.optimizer == "own-adamw":
        optimizer.fault = loop.fault
    return [optimizer]


def make_batch(loop, objective, generator):
    targets = torch.randint(CLASSES, (ROWS, LENGTH), generator=generator)
    inputs = torch.randn(ROWS, LENGTH, CLASSES, generator=generator)
    inputs = targets.roll(1, 1) if loop.model == "transformer" else inputs
    batch = {"inputs": inputs, "targets": targets}
    batch["rewards"] = torch.randn(ROWS, generator=generator)
    if "padding" in loop.habits:
        lengths = torch.randint(2, LENGTH + 1, (ROWS, 1), generator=generator)
        targets[torch.arange(LENGTH) >= lengths] = -100
    return batch | objective.annotate(batch, generator)


def split(loop, batch):
    sizes = ROWS // loop.micro_batches
    if "uneven" in loop.habits:
        sizes = {1: ROWS, 2: [2, 6], 3: [2, 4, 2]}[loop.micro_batches]
    parts = zip(*(each.split(sizes) for each in batch.values()), strict=True)
    return [dict(zip(batch, part, strict=True)) for part in parts]


def loss_of(loop, objective, batch, reduction, turn, feedback):
    narrow = {"autocast": torch.bfloat16, "fp16": torch.float16}.get(loop.precision)

    def call(module, *inputs):
        with torch.autocast("cpu", narrow, enabled=narrow is not None):
            if loop.precision == "bf16":
                inputs = [each.bfloat16() if each.is_floating_point() else each for each in inputs]
            outputs = module(*inputs)
        if not torch.is_tensor(outputs):
            return [each.float() for each in outputs]
        return feedback.cut(outputs.float()) if "feedback" in loop.habits else outputs.float()

    if "noise" in loop.draws:
        batch = batch | {"inputs": batch["inputs"] + 0.1 * torch.randn_like(batch["inputs"])}
    loss = objective.loss(call, batch, reduction, turn)
    if "penalty" in loop.habits:
        terms = objective.count(batch) if reduction == "sum" else 1
        loss = loss + terms * objective.penalty(turn)
    return loss


def accumulate(loop, objective, scaler, parts, turn):
    """Runs the backward passes. Returns what their sum is yet to be divided by, if anything."""
    counts = [objective.count(part) for part in parts]
    later = loop.divides_later and loop.fault != "not-divided" and loop.weighting != "sum"
    weighting = loop.weighting
    if loop.fault in ("not-divided", "mean-of-means"):
        weighting = "number"
    elif later and weighting != "number":
        weighting = "number" if len(set(counts)) == 1 else "count"
    divisor = len(parts) if weighting == "number" else sum(counts)
    reduction = "mean" if weighting in ("share", "number") else "sum"
    for index, (part, count) in enumerate(zip(parts, counts, strict=True)):
        if loop.fault == "lost-micro-batch" and index == 1:
            for model in objective.players[turn]:
                model.zero_grad()
        feedback = Feedback()
        loss = loss_of(loop, objective, part, reduction, turn, feedback)
        if weighting == "share":
            loss = loss * (count / divisor)
        elif weighting != "sum" and not later and loop.fault != "not-divided":
            loss = loss / divisor
        scaler.scale(loss if loop.factor == 1 else loss * loop.factor).backward()
        feedback.finish()
    if loop.fault == "divided-twice":
        return len(parts) * (divisor if later else 1)
    return divisor if later else None


def clip(loop, weights):
    gradients = [each.grad for each in weights if each.grad is not None]
    if loop.clip == "torch":
        nn.utils.clip_grad_norm_(weights, loop.max_norm)
    elif loop.clip == "own":
        norm = torch.stack([each.float().norm() for each in gradients]).norm()
        torch._foreach_mul_(gradients, float((loop.max_norm / (norm + 1e-6)).clamp(max=1)))


class Updater:
    """What follows the backward passes of one turn of a step."""

    def __init__(self, loop, models, scaler):
        self.loop, self.scaler = loop, scaler
        weights = [each for model in models for each in model.parameters()]
        weights = weights[: -1 if loop.fault == "left-out" else None]
        self.master = MasterWeights(weights) if "master" in loop.habits else None
        self.weights = self.master.masters if self.master else weights
        self.hides_masters = self.master is not None and loop.optimizer in BY_HAND
        self.optimizers = build_optimizers(loop, self.weights)

    def finish_gradient(self, divisor):
        loop = self.loop
        if self.master:
            self.master.take_gradients()
        if loop.fault == "clipped-before-unscaling":
            clip(loop, self.weights)
        for each in self.optimizers:
            self.scaler.unscale_(each)
        gradients = [each.grad for each in self.weights if each.grad is not None]
        if divisor:
            torch._foreach_div_(gradients, divisor)
        if loop.fault == "one-tensor":
            max(gradients, key=torch.norm).mul_(1.5)
        if loop.fault != "clipped-before-unscaling":
            clip(loop, self.weights)

    def update(self, step):
        decay = step + 1 + (self.loop.fault == "rate")
        for each in self.optimizers:
            if self.loop.optimizer in BY_HAND:
                each.descend(each.lr / decay)
            else:
                each.param_groups[0]["lr"] = each.defaults["lr"] / decay
                self.scaler.step(each)
        if self.master and self.loop.fault != "not-copied-back":
            self.master.copy_back()


def train(loop, steps=5, moves=None):
    """`moves` gets those of the weights that the judge sees updated."""
    torch.manual_seed(loop.seed)
    random.seed(loop.seed)
    kind = OBJECTIVES.get(loop.loss, UsualLoss)
    objective = kind(loop, partial(build_model, loop), CLASSES, CLASSES)
    objective.plant(loop.fault)
    large = loop.weighting == "sum" or loop.factor > 1 or loop.loss == "vae"
    scaler = torch.amp.GradScaler("cpu", 4 if large else 1024, enabled=loop.precision == "fp16")
    updaters = [Updater(loop, models, scaler) for models in objective.players]
    data = torch.Generator().manual_seed(loop.seed + 1)
    for step in range(steps):
        if step == 0 or loop.fault != "stale-batch":
            batch = make_batch(loop, objective, data)
        for turn, updater in enumerate(updaters):
            updater.finish_gradient(accumulate(loop, objective, scaler, split(loop, batch), turn))
            seen = updater.master.weights if updater.hides_masters else updater.weights
            before = {each: each.detach().clone() for each in seen if moves is not None}
            updater.update(step)
            if before:
                moves += moves_since(before)
            for model in objective.models():
                model.zero_grad()
        scaler.update()
    return objective.models()
