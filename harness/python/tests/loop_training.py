"""Trains a seeded loop, and commits its fault."""

import copy
import math
import random

import torch
import transformers
from loop_losses import Feedback
from loop_optimizers import ADAMW_FAULTS, BY_HAND, MasterWeights, OwnAdamW
from loop_setup import build_objective, build_optimizers, make_annotated_batch, outputs_of
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

VALUE_LIMIT = 0.01  # of the gradient, where a loop clips by value
# To know the size of these takes the right step as well, which a judged run must not compute.
REHEARSED_GRADIENT_FAULTS = (
    *("mean-of-means", "lost-micro-batch", "clipped-before-unscaling"),
    *("activation-backward", "loss-backward", "dropout-backward"),
)
REHEARSED_FAULTS = (*REHEARSED_GRADIENT_FAULTS, *ADAMW_FAULTS)


def clip(loop, tensors):
    gradients = [each.grad for each in tensors if each.grad is not None]
    if loop.clipping == "norm":
        clip_grad_norm_(tensors, 0.3)
    elif loop.clipping == "value":
        clip_grad_value_(tensors, VALUE_LIMIT)
    elif loop.clipping == "groups":
        for some in (tensors[:3], tensors[3:]):
            clip_grad_norm_(some, 0.1)
    elif loop.clipping == "own-norm":
        norm = math.hypot(*(each.float().norm() for each in gradients))
        torch._foreach_mul_(gradients, min(1, 0.5 / (norm + 1e-6)))
    elif loop.clipping == "own-value":
        for each in gradients:
            each.clamp_(-VALUE_LIMIT, VALUE_LIMIT)


def norm_of(tensors):
    return math.hypot(*(each.double().norm() for each in tensors))


def relative_error(found, right):
    errors = [one.double() - other for one, other in zip(found, right, strict=True)]
    return norm_of(errors) / norm_of(right) if norm_of(right) else 0


def moves_since(before):
    """How far each tensor has moved from its copy, and how far one rounding could move it."""
    return [
        (norm_of([each.detach().double() - old]), torch.finfo(old.dtype).eps / 2 * norm_of([old]))
        for each, old in before.items()
    ]


def rounds_away(moves):
    """Whether tensors that move by only a few roundings may hold a twentieth of the update."""
    lost = (max(move, rounding) for move, rounding in moves if move < 16 * rounding)
    return math.hypot(*lost) > math.hypot(*(move for move, _ in moves)) / 20


class Training:
    """`errors` gets the planted fault's real size in each recorded step, relative to the whole.

    For REHEARSED_FAULTS it takes a `rehearsal`: a run that nobody judges. That also fills `moves`.
    Under the fault "one-tensor", `norms` gets each step's: the whole gradient's, and that tensor's.
    """

    def __init__(self, loop, steps=12, rehearsal=False):
        self.loop, self.steps, self.rehearsal = loop, steps, rehearsal
        self.errors, self.moves, self.norms = [], [], []

    def __call__(self):
        loop = self.loop
        torch.manual_seed(loop.seed)
        if loop.varied:
            random.seed(loop.seed + 1)
        rng = random.Random(loop.seed)
        self.objective = build_objective(loop)
        large = loop.weighting == "sum" or loop.factor > 1 or loop.loss == "vae"
        scale = 2.0**3 if large else 2.0**12
        self.scaler = torch.amp.GradScaler(loop.device, scale, enabled=loop.precision == "fp16")
        self.players = [Player(self, turn) for turn in range(len(self.objective.players))]
        # Few batches, so that a long run learns them by heart.
        data = [self.make_step(rng) for _ in range(rng.choice([1, 3]))]
        for step in range(loop.skip + self.steps):
            for player in self.players:
                player.plant(loop.fault if step >= loop.skip else "")
                is_measured = self.rehearsal and step >= loop.skip
                before = {each: each.detach().clone() for each in player.judged if is_measured}
                player.take_step(data[step % len(data)], step)
                self.moves += moves_since(before)
            self.scaler.update()
            for player in self.players:
                for schedule in player.schedules:
                    schedule.step()
            if "validation" in loop.habits:
                with torch.set_grad_enabled(step % 2 == 0):
                    self.validate(make_annotated_batch(loop, self.objective, rng))

    def make_step(self, rng):
        """Its micro-batches. To divide by their number is right just if their counts are equal."""
        loop, count, batches = self.loop, self.objective.count, []
        while len(batches) < loop.micro_batches:
            batch = make_annotated_batch(loop, self.objective, rng)
            if batches and loop.fault == "mean-of-means":
                suits = count(batch) != count(batches[0])
            else:
                suits = not batches or loop.weighting != "number"
                suits = suits or count(batch) == count(batches[0])
            if suits:
                batches.append(batch)
        return batches

    def validate(self, batch):
        for model in self.objective.models():
            model.eval()
        self.loss_of(batch, "mean", 0)
        for model in self.objective.models():
            model.train()

    def loss_of(self, batch, reduction, turn, feedback=None):
        loop = self.loop

        def call(model, *inputs):
            outputs = outputs_of(loop, model, *inputs)
            return feedback.cut(outputs) if feedback else outputs

        if "noise" in loop.draws and torch.is_tensor(batch["inputs"]):
            batch = batch | {"inputs": batch["inputs"] + 0.1 * torch.randn_like(batch["inputs"])}
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(loop.precision)
        with torch.autocast(loop.device, dtype, enabled=dtype is not None):
            loss = self.objective.loss(call, batch, reduction, turn)
        if "penalty" in loop.habits:
            terms = self.objective.count(batch) if reduction == "sum" else 1
            loss = loss + terms * self.objective.penalty(turn)
        return loss


class Player:
    """The models that one turn of a step trains, and their optimizers. Only a GAN has two."""

    def __init__(self, training, turn):
        self.training, self.turn, self.faulty = training, turn, ""
        self.loop, self.scaler, self.errors = training.loop, training.scaler, training.errors
        self.models = training.objective.players[turn]
        self.tensors = [
            each for model in self.models for each in model.parameters() if each.requires_grad
        ]
        self.master = MasterWeights(self.tensors) if "master" in self.loop.habits else None
        self.updated = self.master.masters if self.master else self.tensors
        # Without an optimizer, nothing tells a check that there are masters.
        self.judged = self.tensors if self.loop.optimizer in BY_HAND else self.updated
        self.optimizers, self.schedules = build_optimizers(self.loop, self.updated), []
        if self.loop.optimizer in BY_HAND:
            return
        warm_up = 2 * ("warm-up" in self.loop.habits)
        for each in self.optimizers:
            self.schedules.append(transformers.get_cosine_schedule_with_warmup(each, warm_up, 400))
            each.register_step_pre_hook(self.before_step)
            each.register_step_post_hook(self.after_step)

    def plant(self, fault):
        self.faulty = fault
        self.training.objective.plant(fault)
        if self.loop.optimizer == "own-adamw":
            self.optimizers[0].fault = fault

    def take_step(self, batches, step):
        if self.training.rehearsal and self.faulty in REHEARSED_GRADIENT_FAULTS:
            self.rehearse_gradient(batches)
        if self.training.rehearsal and self.faulty in ADAMW_FAULTS:
            self.rehearse_adamw(batches)
        rest = self.optimizers
        with torch.compiler.set_stance("force_eager"):  # torchao would compile its step
            if "closure" in self.loop.habits:
                first, *rest = self.optimizers
                first.step(torch.enable_grad()(lambda: self.gradient(batches)))
            else:
                self.gradient(batches)
            for each in rest:
                self.update(each, step)
        if self.faulty == "not-copied-back":
            self.errors.append(1)
        elif self.master:
            self.master.copy_back()

    def update(self, optimizer, step):
        if self.loop.optimizer not in BY_HAND:
            self.scaler.step(optimizer)
        elif self.faulty == "uphill":
            self.errors.append(2)
            optimizer.descend(-optimizer.lr * 0.99**step)
        else:
            optimizer.descend(optimizer.lr * 0.99**step)

    def gradient(self, batches):
        loop = self.loop
        stale = {}
        if self.faulty == "stale":
            stale = {each: each.grad.clone() for each in self.tensors if each.grad is not None}
        else:
            self.zero_grad()
        divisor = self.accumulate(batches)
        gradients = [each.grad for each in self.tensors if each.grad is not None]
        if self.faulty == "one-tensor":
            wrong = gradients[loop.seed % len(gradients)]
            # Where the loop's own clamp cuts every element, the training is that without the fault.
            least = float(wrong.abs().min()) / self.scaler.get_scale()
            if (loop.clipping != "own-value" or least < VALUE_LIMIT) and norm_of(gradients):
                self.errors.append(loop.size * norm_of([wrong]) / norm_of(gradients))
            self.training.norms.append((norm_of(gradients), norm_of([wrong])))
            wrong.mul_(1 + loop.size)
        elif stale and (loop.varied or not self.scaler.is_enabled()):
            fresh = [
                each.grad - stale.get(each, 0) for each in self.tensors if each.grad is not None
            ]
            self.errors.append(norm_of(stale.values()) / (norm_of(fresh) or math.inf))
        elif self.faulty in ("factor", "undivided"):
            self.errors.append(loop.size if self.faulty == "factor" else len(batches) - 1)
        elif self.faulty == "divided-twice":
            self.errors.append(1 - 1 / len(batches))
            divisor = len(batches)
        if divisor:
            torch._foreach_div_(gradients, divisor)
        if self.master:
            self.master.take_gradients()
        if self.faulty == "clipped-before-unscaling":
            clip(loop, self.updated)
        elif loop.clipping != "none":
            for each in self.optimizers:
                self.scaler.unscale_(each)
            clip(loop, self.updated)

    def zero_grad(self):
        for model in self.models:
            model.zero_grad(set_to_none="zeros" not in self.loop.habits)

    def accumulate(self, batches):
        """Runs the backward passes. Returns what their sum is yet to be divided by, if anything."""
        loop, fault = self.loop, self.faulty
        weighting = "number" if fault == "mean-of-means" else loop.weighting
        counts = [self.training.objective.count(batch) for batch in batches]
        late = (
            "late-division" in loop.habits
            and not loop.clipping.startswith("own")
            and not loop.fault
            and weighting != "sum"
        )
        divisor = len(batches) if weighting == "number" else sum(counts)
        divisor = divisor / len(batches) if fault == "undivided" else divisor
        factor = 1 + loop.size if fault == "factor" else loop.factor
        reduction = "mean" if weighting in ("share", "number") else "sum"
        for index, (batch, count) in enumerate(zip(batches, counts, strict=True)):
            if fault == "lost-micro-batch" and index == 1:
                self.zero_grad()
            feedback = Feedback() if "feedback" in loop.habits else None
            loss = self.training.loss_of(batch, reduction, self.turn, feedback)
            if weighting == "share":
                loss = loss * (count if late else count / divisor)
            elif weighting != "sum" and not late and divisor != 1:
                loss = loss / divisor
            self.scaler.scale(loss if factor == 1 else loss * factor).backward()
            if feedback:
                feedback.finish()
        return divisor if late else None

    def trial_gradient(self, batches, fault):
        """The gradient under that fault, unclipped and unscaled, of the draws that come next."""
        planted, state = self.faulty, random.getstate()
        self.plant(fault)
        with torch.random.fork_rng([0] * (self.loop.device == "cuda")):
            self.zero_grad()
            self.accumulate(batches)
        random.setstate(state)
        self.plant(planted)
        copies = [each.detach().double().requires_grad_() for each in self.tensors]
        for one, each in zip(copies, self.tensors, strict=True):
            one.grad = torch.zeros_like(one) if each.grad is None else each.grad.double()
            one.grad /= self.scaler.get_scale()
        return copies

    def rehearse_gradient(self, batches):
        right, wrong = self.trial_gradient(batches, ""), self.trial_gradient(batches, self.faulty)
        if self.faulty == "clipped-before-unscaling":
            clip(self.loop, right)
            torch._foreach_mul_([each.grad for each in wrong], self.scaler.get_scale())
            clip(self.loop, wrong)
            torch._foreach_div_([each.grad for each in wrong], self.scaler.get_scale())
        error = relative_error([each.grad for each in wrong], [each.grad for each in right])
        if math.isfinite(error):  # else the GradScaler skips the step
            self.errors.append(error)

    def rehearse_adamw(self, batches):
        steps = []
        for fault in (self.faulty, ""):
            copies = self.trial_gradient(batches, "")
            clip(self.loop, copies)
            before = [each.detach().clone() for each in copies]
            twin = OwnAdamW(copies, 0)
            twin.load_state_dict(copy.deepcopy(self.optimizers[0].state_dict()))
            twin.fault = fault
            twin.step()
            steps.append([new.detach() - old for new, old in zip(copies, before, strict=True)])
        if math.isfinite(error := relative_error(*steps)):
            self.errors.append(error)

    def before_step(self, optimizer, *_):
        self.before = [each.detach().clone() for each in self.updated]

    def after_step(self, optimizer, *_):
        loop = self.loop
        changes = {"length": loop.size, "one-update": loop.size, "uphill": -2, "still": -1}
        if self.faulty not in changes:
            return
        change = changes[self.faulty]
        steps = [
            each.detach().double() - old
            for each, old in zip(self.updated, self.before, strict=True)
        ]
        errors = []
        for i, (each, step) in enumerate(zip(self.updated, steps, strict=True)):
            if self.faulty != "one-update" or i == loop.seed % len(steps):
                right = each.detach().clone()
                each.data.copy_(right + change * step)
                errors.append(each.detach().double() - right)
        if norm_of(steps) > 0:
            self.errors.append(norm_of(errors) / norm_of(steps))
