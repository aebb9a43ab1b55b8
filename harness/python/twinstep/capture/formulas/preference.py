"""Recognises DPO: the mean over pairs of -log sigmoid(x), with x = beta * margin.

The margin is log p(chosen) - log p(rejected), less the same under a reference model. So each
target of a chosen answer has the weight c * beta * sigmoid(-x), and of a rejected one minus that.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ...support import models
from ...support.documents import layout_of
from ...support.formats import roundoff
from ..evidence import Preference, Use
from ..passes import Pass
from .cross_entropy import Fit, Form, losses_of


def answers_of(use: Use) -> list[Any]:
    """For each document that has a target, a mask of those targets."""
    assert use.fit is not None
    chosen, ids = use.fit.chosen, use.named.get("input_ids")
    if torch.is_tensor(ids) and ids.shape == chosen.shape:  # type: ignore[union-attr]
        spans = layout_of(use.named).spans()
    else:
        spans = [(row, slice(None)) for row in range(len(chosen))] if chosen.dim() > 1 else []
    masks = []
    for row, positions in spans:
        mask = torch.zeros_like(chosen)
        mask[row, positions] = chosen[row, positions]
        masks.append(mask)
    return [mask for mask in masks if mask.any()]


def target_losses(outputs: dict[str, Any], targets: Any) -> Any:
    """-log p of each target, from a pass's logits or log-probabilities; None if it has neither."""
    key = models.logits_key(outputs)
    if key is not None and outputs[key].shape[:-1] == targets.shape:
        return losses_of(outputs[key], targets, Form())
    if (key := log_probs_key(outputs, targets)) is not None:
        return -padded_like(outputs[key], targets)
    return None


def log_probs_key(outputs: dict[str, Any], targets: Any) -> str | None:
    shapes = (targets.shape, targets[..., 1:].shape)
    return next(
        (key for key in outputs if "log_prob" in key and outputs[key].shape in shapes), None
    )


def padded_like(values: Any, targets: Any) -> Any:
    return torch.nn.functional.pad(values.cpu().double(), (0, targets.shape[-1] - values.shape[-1]))


def _references_of(use: Use, fit: Fit, others: Iterable[Pass]) -> list[tuple[Any, Any]]:
    """The modules that ran on the same tokens without a gradient, each with its targets' losses."""

    def tokens(named: dict[str, Any]) -> Any:
        return named.get("input_ids", next(iter(named.values()), None))

    ids, found = tokens(use.named), []
    for other in others:
        own = tokens(other.named)
        if torch.is_tensor(own) and own.shape == ids.shape and own.equal(ids):
            found.append((other.module, target_losses(other.outputs, fit.targets)))
    return [each for each in found if each[1] is not None]


def _shares_trained_weights(reference: Any, policy: Any) -> bool:
    """With adapters, the policy without them is the reference."""
    trained = {each for each in policy.parameters() if each.requires_grad}
    return not hasattr(policy, "peft_config") and not trained.isdisjoint(reference.parameters())


def recognise_dpo(
    uses: Sequence[Use], value: float, inputs: Sequence[Any], others: Sequence[Pass], dtype: Any
) -> Preference | None:
    """`inputs` are those of the graph's log-sigmoids, and `others` passes without a gradient."""
    weights, doubts, log_probs, references = [], [], [], []  # by answer
    for use, fit in ((use, use.fit) for use in uses if use.fit is not None):
        candidates = _references_of(use, fit, others)
        for mask in answers_of(use):
            weights.append(fit.common_weight(mask) if fit.form == Form() else None)
            doubts.append(float(fit.doubt[mask].min()))
            log_probs.append(-float(fit.losses[mask].sum()))
            references.append([(module, -float(each[mask].sum())) for module, each in candidates])
    if not weights or None in weights:
        return None
    w, own = (torch.tensor(each, dtype=torch.float64) for each in (weights, log_probs))
    won, doubt = w > 0, 4 * (max(doubts) + roundoff(dtype))
    if 2 * int(won.sum()) != len(w) or not torch.allclose(w[won], -w[~won], rtol=doubt, atol=0):
        return None

    for x in (each for each in inputs if len(each) == len(w) // 2):
        weight = value / float(-torch.nn.functional.logsigmoid(x).sum())
        betas = w[won] / (weight * torch.sigmoid(-x))
        beta = float(betas.mean())
        if not beta > 0 or not ((betas / beta - 1).abs() <= doubt * (1 + x.abs())).all():
            continue
        if not all(references):
            return Preference(weight, len(x), beta, "unseen")
        for candidate in zip(*references, strict=False):
            gains = own - torch.tensor([each for _, each in candidate], dtype=torch.float64)
            slack = doubt * (own[won].abs() + own[~won].abs() + 1)
            if ((gains[won] - gains[~won] - x / beta).abs() <= slack).all():
                shared = _shares_trained_weights(candidate[0][0], uses[0].module)
                return Preference(weight, len(x), beta, "the policy" if shared else "frozen")
    return None
