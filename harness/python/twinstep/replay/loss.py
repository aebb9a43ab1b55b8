"""From a step's backward passes, what its gradient should be: documents, or calls to repeat."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..capture.evidence import Backward, Use
from ..capture.formulas.cross_entropy import Form
from ..capture.formulas.preference import answers_of
from ..support.documents import IGNORED, Piece, split_batch
from . import text
from .model import Replay
from .normalisation import Context, Weighting, find_weighting


@dataclass
class Objective:
    name: str = "cross-entropy"
    #: How the loss differs from all that Twinstep knows. `calls` then take its derivative as given.
    unknown: str = ""
    weighting: Weighting = "token"
    form: Form = field(default_factory=Form)
    calls: list[Replay] = field(default_factory=list)
    #: The same step, one document at a time, where it is text. Their weights are as they should be.
    pieces: list[Piece] = field(default_factory=list)
    declared: list[Piece] = field(default_factory=list)  # what the labels say, for the stage `data`
    loss: float | None = None  # as the subject's outputs give it
    loss_offset: float = 0
    warnings: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Hints:
    """What the user has said, or the model allows."""

    model: Any
    given: Sequence[Piece] = ()  # by add_batch
    targets: Sequence[Any] = ()  # by add_targets, one for each backward
    has_loss: bool = False
    has_logits: bool = False  # a way to run one document


def objective_of(ranks: Sequence[Sequence[Backward]], context: Context, hints: Hints) -> Objective:
    every = [backward for rank in ranks for backward in rank]
    uses = [use for backward in every for use in backward.uses]
    objective = Objective(declared=list(hints.given) or text.labelled_pieces(uses))
    if hints.has_loss:
        return _with_own_loss(objective, uses, context, hints)

    kinds = {backward.kind for backward in every if backward.uses or not hints.given}
    forms = {fit.form for backward in every for fit in backward.fits if fit.chosen.any()}
    if "unknown" in kinds or len(kinds) > 1 or len(forms) > 1:
        objective.unknown = "is not one that Twinstep knows"
    else:
        objective.form = next(iter(forms), Form())
        objective.weighting, objective.unknown = find_weighting(ranks, context)
    if objective.unknown:
        share = 1 / (len(ranks) * context.loss_scale)
        objective.name = "unknown loss"
        objective.calls = [_as_it_was(use, share) for use in uses]
    elif kinds == {"dpo"}:
        _define_dpo(objective, every, hints)
    else:
        _define_cross_entropy(objective, ranks, hints)
    return objective


def _call(use: Use, **loss: Any) -> Replay:
    return Replay(
        path=use.module,
        args=use.args,
        kwargs=use.kwargs,
        buffers=use.buffers,
        modes=use.modes,
        autocast=use.autocast,
        sizes={} if use.compiled else use.sizes,
        choices=use.choices,
        **loss,
    )


def _as_it_was(use: Use, factor: float) -> Replay:
    if use.fit is not None and not use.cotangents:
        return _call(
            use, targets=use.fit.targets, weights=factor * use.fit.weights, form=use.fit.form
        )
    return _call(
        use, cotangents={key: factor * each.double() for key, each in use.cotangents.items()}
    )


def _mean_weights(masks: Sequence[Any], like: Any, weighting: Weighting, total: int) -> Any:
    """`masks` are the documents' targets, and `total` the step's targets or documents."""
    weights = torch.zeros_like(like, dtype=torch.float64)
    for mask in masks:
        weights[mask] = 1 / (total * (int(mask.sum()) if weighting == "sequence" else 1))
    return weights


def _as_a_mean(pieces: Sequence[Piece], weighting: Weighting) -> list[Piece]:
    counts = [int((piece.targets != IGNORED).sum()) for piece in pieces]
    total = sum(counts) if weighting == "token" else sum(count > 0 for count in counts)
    return [
        replace(
            piece,
            weights=_mean_weights(
                [piece.targets != IGNORED] if count else [], piece.targets, weighting, total
            ),
        )
        for piece, count in zip(pieces, counts, strict=True)
    ]


def _define_cross_entropy(
    objective: Objective, ranks: Sequence[Sequence[Backward]], hints: Hints
) -> None:
    every = [backward for rank in ranks for backward in rank]
    heads = [use for backward in every for use in backward.uses if use.fit is not None]
    by_token = objective.weighting == "token"
    masks = {use: [use.fit.chosen] if by_token else answers_of(use) for use in heads if use.fit}
    total = sum(int(mask.sum()) if by_token else 1 for each in masks.values() for mask in each)
    right = {
        use: _mean_weights(masks[use], use.fit.targets, objective.weighting, max(total, 1))
        for use in heads
        if use.fit is not None
    }
    balance_factor = _balance_factor(objective, heads, len(ranks[0]), len(ranks))

    loss = 0.0
    for backward in every:
        # What lies before or inside a pass gets the same correction as its targets' weights.
        had = sum(fit.total_weight() for fit in backward.fits)
        ratio = sum(float(right[use].sum()) for use in backward.uses if use in right) / (had or 1)
        for use in backward.uses:
            balance_weight = use.balance_weight * balance_factor
            if use.fit is not None:
                loss += float((right[use] * use.fit.losses).sum()) + use.balance * balance_weight
            if use.fit is None or use.head == "inner":
                objective.calls.append(_as_it_was(use, ratio))
                continue
            targets = {"targets": use.fit.targets, "weights": right[use], "form": use.fit.form}
            objective.calls.append(
                _call(use, **targets, balance_weight=balance_weight, logits=use.logits)
            )
    only_heads = len(heads) == len(objective.calls)
    objective.loss = loss if total and only_heads and not hints.given else None
    if any(use.balance_weight for use in heads):
        objective.name += " with balancing"
    pieces = hints.given or (_pieces_of(heads, hints, objective) if only_heads else [])
    objective.pieces = _as_a_mean(pieces, objective.weighting)
    objective.warnings += text.warnings_about_targets(heads, hints.model)


def _balance_factor(objective: Objective, heads: Sequence[Use], passes: int, ranks: int) -> float:
    """What turns the subject's weights of the balancing terms into the right ones. A coefficient
    that is not the config's, times the micro-batches or the ranks, is the script's own choice."""
    found = sum(use.balance_weight for use in heads)
    of_targets = sum(use.fit.total_weight() for use in heads if use.fit is not None)
    if not found or not of_targets:
        return 0
    setting = heads[0].balance_setting
    for times in (1, passes, ranks, passes * ranks):
        if math.isclose(found / of_targets, times * setting, rel_tol=0.02):
            if times > 1:
                objective.warnings.append(
                    f"the routers' balancing loss weighs {times} times router_aux_loss_coef: it is "
                    "not divided by the number of micro-batches or ranks"
                )
            return setting / found
    return 1 / of_targets


def _define_dpo(objective: Objective, every: Sequence[Backward], hints: Hints) -> None:
    """An answer's weight follows from the subject's own margin. The loss is linear around that."""
    found = [each.preference for each in every if each.preference is not None]
    pairs = sum(each.pairs for each in found)
    objective.name = f"DPO with beta {found[0].beta:.2g}"
    heads, loss, linear_part = [], 0.0, 0.0
    for backward, preference in zip(every, found, strict=True):
        ratio = 1 / (pairs * preference.weight)
        loss += ratio * backward.value
        for use in backward.uses:
            if use.fit is None:
                objective.calls.append(_as_it_was(use, ratio))
                continue
            weights = torch.zeros_like(use.fit.weights)
            for mask in answers_of(use):
                weights[mask] = ratio * (use.fit.common_weight(mask) or 0)
            linear_part += float((weights * use.fit.losses).sum())
            objective.calls.append(_call(use, targets=use.fit.targets, weights=weights))
            heads.append(replace(use, fit=replace(use.fit, weights=weights), logits=None))
    objective.loss_offset = loss - linear_part
    if len(heads) == len(objective.calls):
        objective.loss, objective.pieces = loss, _pieces_of(heads, hints, objective)
    references = {each.reference for each in found}
    if "unseen" in references:
        objective.notices.append(
            "no reference model ran beside the policy, so its log-probabilities are taken as given"
        )
    if "the policy" in references:
        objective.warnings.append("DPO's reference model shares the weights that are trained")


def _with_own_loss(
    objective: Objective, uses: Sequence[Use], context: Context, hints: Hints
) -> Objective:
    objective.name, objective.weighting = "your loss", context.declared or "token"
    targets = list(hints.targets) or [use.likely_targets for use in uses]
    if hints.given:
        objective.pieces = _as_a_mean(hints.given, objective.weighting)
    elif len(targets) != len(uses) or any(each is None for each in targets):
        objective.unknown = "was given, but its targets were not found"
    else:
        counted = [
            torch.ones(len(each), dtype=torch.bool) if each.is_floating_point() else each != IGNORED
            for each in targets
        ]
        total = max(sum(int(each.sum()) for each in counted), 1)
        for use, own, chosen in zip(uses, targets, counted, strict=True):
            objective.calls.append(_call(use, targets=own, weights=chosen.double() / total))
        pairs = list(zip(uses, targets, strict=True))
        if all(text.splits(use, own, hints.model, hints.has_logits) for use, own in pairs):
            pieces = [each for use, own in pairs for each in split_batch(text.batch_of(use), own)]
            objective.pieces = _as_a_mean(pieces, objective.weighting)
    return objective


def _pieces_of(heads: Sequence[Use], hints: Hints, objective: Objective) -> list[Piece]:
    """Empty unless every pass can be run one document at a time."""
    fits = [(use, use.fit) for use in heads if use.fit is not None]
    if all(text.splits(use, fit.targets, hints.model, hints.has_logits) for use, fit in fits):
        return [
            piece
            for use, fit in fits
            for piece in split_batch(text.batch_of(use), fit.targets, fit.weights, use.logits)
        ]
    if any(map(text.is_packed, heads)):
        objective.notices.append(
            "packed rows were repeated whole, so a leak between their documents was not looked for"
        )
    return []
