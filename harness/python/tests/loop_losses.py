"""The seeded loops' losses, each with the models and the data that it needs.

A batch is a dict of `inputs`, of `targets` in which -100 is ignored, and of what `annotate` adds.
`loss` gives the mean or the sum of `count` terms. It runs a model by `call(model, *inputs)`.
"""

import math
import random

import torch
from loop_functions import SMOOTHING, FusedCrossEntropy
from loop_networks import LATENT, Autoencoder, Towers
from torch.nn import functional


def reduce(terms, reduction):
    return terms.mean() if reduction == "mean" else terms.sum()


def reduce_masked(terms, mask, reduction):
    total = (terms * mask).sum()
    return total / mask.sum() if reduction == "mean" else total


def chosen(log_probs, targets):
    return log_probs.gather(-1, targets.clamp(min=0)[..., None])[..., 0]


class Objective:
    """`build(inputs, outputs)` makes a model of those widths, which default to the data's."""

    fault = ""

    def __init__(self, loop, build, features, classes):
        self.loop, self.features, self.classes = loop, features, classes
        self.players = self.build_players(build)
        self.model = self.players[0][0]

    def build_players(self, build):
        """The models that each turn of a step trains."""
        return [[build()]]

    def models(self):
        return [model for player in self.players for model in player]

    def plant(self, fault):
        """Sets the fault in whatever has a backward pass of its own."""
        for part in (self, *(module for model in self.models() for module in model.modules())):
            if hasattr(part, "fault"):
                part.fault = fault

    def annotate(self, batch, generator):
        return {}

    def count(self, batch):
        return len(batch["targets"])

    def penalty(self, turn):
        weights = [each for model in self.players[turn] for each in model.parameters()]
        return 1e-3 * sum(each.float().square().sum() for each in weights if each.requires_grad)


class PositionLoss(Objective):
    """Has a term for each position with a target, and suits any model."""

    def count(self, batch):
        return int((batch["targets"] != -100).sum())

    def loss(self, call, batch, reduction, turn):
        if "mixup" not in self.loop.draws:
            return self.of_outputs(call(self.model, batch["inputs"]), batch, reduction)
        share, order = random.betavariate(1, 1), torch.randperm(len(batch["inputs"]))
        others = {key: value[order] for key, value in batch.items()}
        outputs = call(self.model, share * batch["inputs"] + (1 - share) * others["inputs"])
        if "values" in batch:
            values = share * batch["values"] + (1 - share) * others["values"]
            return self.of_outputs(outputs, batch | {"values": values}, reduction)
        first, second = (self.of_outputs(outputs, each, reduction) for each in (batch, others))
        return share * first + (1 - share) * second

    def of_outputs(self, outputs, batch, reduction):
        live = batch["targets"] != -100
        return self.of_rows(outputs[live], batch["targets"][live], reduction)


class CrossEntropy(PositionLoss):
    def of_outputs(self, outputs, batch, reduction):
        logits, targets = outputs.flatten(0, -2), batch["targets"].flatten()
        return functional.cross_entropy(logits, targets, reduction=reduction)


class Smoothed(PositionLoss):
    def of_rows(self, logits, targets, reduction):
        return functional.cross_entropy(
            logits, targets, reduction=reduction, label_smoothing=SMOOTHING
        )


class Fused(PositionLoss):
    def of_rows(self, logits, targets, reduction):
        return FusedCrossEntropy.apply(logits, targets, reduction, self.fault == "loss-backward")


class Focal(PositionLoss):
    def of_rows(self, logits, targets, reduction):
        losses = functional.cross_entropy(logits, targets, reduction="none")
        return reduce(0.25 * (1 - (-losses).exp()) ** 2 * losses, reduction)


class ClassWeighted(PositionLoss):
    """PyTorch's mean divides by the sum of the targets' weights, so that is the count."""

    def weights(self):
        return torch.linspace(0.2, 3, self.classes, device=next(self.model.parameters()).device)

    def count(self, batch):
        return float(self.weights()[batch["targets"][batch["targets"] != -100]].sum())

    def of_rows(self, logits, targets, reduction):
        return functional.cross_entropy(logits, targets, self.weights(), reduction=reduction)


class Regression(PositionLoss):
    """Has a term for each output."""

    function = staticmethod(functional.mse_loss)

    def annotate(self, batch, generator):
        return {"values": torch.randn(*batch["targets"].shape, self.classes, generator=generator)}

    def count(self, batch):
        return super().count(batch) * self.classes

    def of_outputs(self, outputs, batch, reduction):
        values, live = batch["values"], batch["targets"] != -100
        if not live.all():
            outputs, values = outputs[live], values[live]
        return self.function(outputs, values, reduction=reduction)


class Absolute(Regression):
    function = staticmethod(functional.l1_loss)


class Huber(Regression):
    function = staticmethod(functional.huber_loss)


class MultiLabel(Regression):
    function = staticmethod(functional.binary_cross_entropy_with_logits)

    def annotate(self, batch, generator):
        return {"values": (super().annotate(batch, generator)["values"] > 0.5).float()}


class Masked(PositionLoss):
    """A masked autoencoder's."""

    annotate = Regression.annotate

    def of_outputs(self, outputs, batch, reduction):
        errors = (outputs - batch["values"]).square().mean(-1)
        return reduce_masked(errors, batch["targets"] != -100, reduction)


class Distillation(PositionLoss):
    def build_players(self, build):
        self.teacher = build().eval().requires_grad_(False)
        return [[build()]]

    def loss(self, call, batch, reduction, turn):
        live, temperature = batch["targets"] != -100, (1.5, 2.0, 4.0)[self.loop.seed % 3]
        with torch.no_grad():
            theirs = call(self.teacher, batch["inputs"])[live]
        ours = call(self.model, batch["inputs"])[live]
        soft = temperature**2 * functional.kl_div(
            (ours / temperature).log_softmax(-1),
            (theirs / temperature).softmax(-1),
            reduction="batchmean" if reduction == "mean" else "sum",
        )
        if self.loop.seed % 2:
            return soft
        hard = functional.cross_entropy(ours, batch["targets"][live], reduction=reduction)
        return 0.7 * soft + 0.3 * hard


class PolicyGradient(PositionLoss):
    def annotate(self, batch, generator):
        return {"advantages": torch.randn(batch["targets"].shape, generator=generator)}

    def of_outputs(self, outputs, batch, reduction):
        log_probs, mask = outputs.log_softmax(-1), batch["targets"] != -100
        gains = chosen(log_probs, batch["targets"]) * batch["advantages"]
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        bonus = 0.01 * reduce_masked(entropy, mask, reduction)
        return -reduce_masked(gains, mask, reduction) - bonus


class Ppo(PositionLoss):
    def build_players(self, build):
        return [[build(), build(outputs=1)]]

    def annotate(self, batch, generator):
        advantages, returns, drift = (
            torch.randn(batch["targets"].shape, generator=generator) for _ in range(3)
        )
        old = 0.2 * drift - math.log(self.classes)
        return {"advantages": advantages, "returns": returns, "old_log_probs": old}

    def loss(self, call, batch, reduction, turn):
        logits, values = (call(model, batch["inputs"]) for model in self.players[0])
        live, advantages = batch["targets"] != -100, batch["advantages"]
        ratio = (chosen(logits.log_softmax(-1), batch["targets"]) - batch["old_log_probs"]).exp()
        surrogate = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        value_loss = functional.mse_loss(
            values[..., 0][live], batch["returns"][live], reduction=reduction
        )
        return 0.5 * value_loss - reduce(surrogate[live], reduction)


class Reward(Objective):
    def build_players(self, build):
        return [[build(outputs=1)]]

    def annotate(self, batch, generator):
        return {"rejected": torch.randn(batch["inputs"].shape, generator=generator)}

    def loss(self, call, batch, reduction, turn):
        better, worse = (call(self.model, batch[key])[:, -1, 0] for key in ("inputs", "rejected"))
        return -reduce(functional.logsigmoid(better - worse), reduction)


class Contrastive(Objective):
    """An example's negatives are the rest of its micro-batch."""

    def build_players(self, build):
        return [[Towers(build(outputs=8), build(outputs=8))]]

    def annotate(self, batch, generator):
        return {"views": batch["inputs"] + torch.randn(batch["inputs"].shape, generator=generator)}

    def loss(self, call, batch, reduction, turn):
        logits = call(self.model, batch["inputs"], batch["views"])
        matches = torch.arange(len(logits), device=logits.device)
        forth = functional.cross_entropy(logits, matches, reduction=reduction)
        return (forth + functional.cross_entropy(logits.T, matches, reduction=reduction)) / 2


class Variational(Objective):
    def build_players(self, build):
        return [[Autoencoder(build(outputs=2 * LATENT), build(LATENT, self.features))]]

    def loss(self, call, batch, reduction, turn):
        rebuilt, mean, log_variance = call(self.model, batch["inputs"])
        error = functional.mse_loss(rebuilt, batch["inputs"], reduction="sum")
        divergence = -0.5 * (1 + log_variance - mean.square() - log_variance.exp()).sum()
        return (error + divergence) / len(mean) if reduction == "mean" else error + divergence


class Adversarial(Objective):
    """The discriminator has the first turn, and the generator the second."""

    def build_players(self, build):
        return [[build(outputs=1)], [build(LATENT, self.features)]]

    def loss(self, call, batch, reduction, turn):
        def judged(examples, label):
            scores = call(self.model, examples).mean((1, 2))
            return functional.binary_cross_entropy_with_logits(
                scores, torch.full_like(scores, label), reduction=reduction
            )

        latents = torch.randn(*batch["inputs"].shape[:2], LATENT, device=batch["inputs"].device)
        fakes = call(self.players[1][0], latents)
        return judged(fakes, 1) if turn else judged(batch["inputs"], 1) + judged(fakes.detach(), 0)


OBJECTIVES = {
    "plain": CrossEntropy,
    "plain-smoothed": Smoothed,
    "fused": Fused,
    "focal": Focal,
    "class-weighted": ClassWeighted,
    "mse": Regression,
    "l1": Absolute,
    "huber": Huber,
    "bce": MultiLabel,
    "masked": Masked,
    "teacher": Distillation,
    "policy-gradient": PolicyGradient,
    "ppo": Ppo,
    "reward": Reward,
    "contrastive": Contrastive,
    "vae": Variational,
    "gan": Adversarial,
}
DRAWN_LOSSES = tuple(name for name in OBJECTIVES if name != "plain-smoothed")  # "fused"'s base
POSITION_LOSSES = {name for name, kind in OBJECTIVES.items() if issubclass(kind, PositionLoss)}
MIXUP_LOSSES = {"plain", "plain-smoothed", "fused", "focal", "mse", "bce"}


class Feedback:
    """Cuts the graph at the models' outputs. `finish` sends their gradients on."""

    def __init__(self):
        self.cuts = []

    def cut(self, output):
        if not output.requires_grad:
            return output
        self.cuts.append((output, output.detach().requires_grad_()))
        return self.cuts[-1][1]

    def finish(self):
        for output, detached in self.cuts:
            output.backward(detached.grad)
