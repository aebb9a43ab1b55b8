"""Recognises DPO: the mean over pairs of -log sigmoid(x), with x = beta * margin.

The margin is log p(chosen) - log p(rejected), less the same under a reference model. So each
target of a chosen answer has the weight c * beta * sigmoid(-x), and of a rejected one minus that.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from ...support import models
from ...support.formats import roundoff
from ..cross_entropy import Reading, losses_of, padded_like
from ..evidence import Backward, Preference, Use, answers_of
from ..passes import Pass
from .heads import log_probs_key


def _references_of(
    use: Use, targets: torch.Tensor, others: Sequence[Pass]
) -> Iterator[tuple[torch.nn.Module, torch.Tensor]]:
    """The modules that ran on the same tokens without a gradient, each with its targets' losses."""
    ids = use.named.get("input_ids", next(iter(use.named.values()), None))
    for other in others:
        own, outputs = (
            other.named.get("input_ids", next(iter(other.named.values()), None)),
            other.outputs,
        )
        if not (isinstance(own, torch.Tensor) and torch.is_tensor(ids) and torch.equal(own, ids)):
            continue
        if (key := models.logits_key(outputs)) and outputs[key].shape[:-1] == targets.shape:
            yield other.module, losses_of(outputs[key], targets)
        elif key := log_probs_key(outputs, targets):
            yield other.module, -padded_like(outputs[key], targets)


def _shares_trained_weights(reference: torch.nn.Module, policy: torch.nn.Module) -> bool:
    """With adapters, the policy without them is the reference."""
    trained = {each for each in policy.parameters() if each.requires_grad}
    return not hasattr(policy, "peft_config") and not trained.isdisjoint(reference.parameters())


def recognise_dpo(
    backward: Backward,
    readings: Mapping[Use, Reading],
    inputs: Sequence[torch.Tensor],
    others: Sequence[Pass],
) -> bool:
    """`inputs` are those of the graph's log-sigmoids, and `others` passes without a gradient."""
    if len(inputs) != 1 or len(backward.terms) != 1:
        return False
    (x,), (term,) = inputs, backward.terms
    weights = {use: torch.zeros_like(reading.losses) for use, reading in readings.items()}
    by_answer, references = [], []
    for use, reading in readings.items():
        candidates = list(_references_of(use, reading.targets, others))
        for mask in answers_of(use, reading.targets):
            weights[use][mask] = weight = reading.weight_of(mask)
            by_answer.append([weight, -float(reading.losses[mask].sum())])
            references.append([(module, -float(each[mask].sum())) for module, each in candidates])
    if len(by_answer) != 2 * len(x) or not all(readings[u].explains(weights[u]) for u in weights):
        return False

    w, own = torch.tensor(by_answer, dtype=torch.float64).T
    won, doubt = w > 0, 8 * max(term.roundoff, roundoff(backward.product_dtype))
    if int(won.sum()) != len(x) or not torch.allclose(w[won], -w[~won], rtol=doubt, atol=0):
        return False
    value = abs(term.weight) * float(-torch.nn.functional.logsigmoid(x).sum())
    betas = w[won] / (abs(term.weight) * torch.sigmoid(-x))
    beta = float(betas.mean())
    if (
        abs(backward.value - value) > doubt * value
        or not ((betas / beta - 1).abs() <= doubt * (1 + x.abs())).all()
    ):
        return False

    found = None if all(references) else Preference(beta, "unseen")
    for candidate in zip(*references, strict=False):
        gains = own - torch.tensor([each for _, each in candidate], dtype=torch.float64)
        slack = doubt * (own[won].abs() + own[~won].abs() + 1)
        if not found and ((gains[won] - gains[~won] - x / beta).abs() <= slack).all():
            shared = _shares_trained_weights(candidate[0][0], next(iter(readings)).module)
            found = Preference(beta, "the policy" if shared else "frozen")
    if found is not None:
        backward.preference = found
        backward.weightings["token"] = replace(term, weight=abs(term.weight), count=len(x))
        for use, reading in readings.items():
            use.known = reading.known(weights[use])
    return found is not None
