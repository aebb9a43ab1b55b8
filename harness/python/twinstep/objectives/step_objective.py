"""From a step's backward passes, what its gradient should be: as documents, or as calls to repeat."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .. import models
from ..documents import IGNORED, Piece, declared_targets, layout_of, split_batch
from ..oracles.plain_runs import Replay
from .cross_entropy import Form
from .evidence import Backward, Use
from .normalisation import Context, Weighting, find_weighting
from .preference import answers_of

_TEXT_ARGUMENTS = {
    *("input_ids", "labels", "shift_labels", "attention_mask", "position_ids", "cache_position"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
    "num_items_in_batch",
}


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
    objective = Objective(declared=list(hints.given) or _declared_pieces(uses))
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


def _declared_pieces(uses: Sequence[Use]) -> list[Piece]:
    batches = [(use.named, declared_targets(use.named)) for use in uses if _is_text(use)]
    return [
        piece
        for batch, targets in batches
        if targets is not None
        for piece in split_batch(batch, targets)
    ]


def _call(use: Use, **loss: Any) -> Replay:
    return Replay(
        path=use.module,
        args=use.args,
        kwargs=use.kwargs,
        buffers=use.buffers,
        modes=use.modes,
        autocast=use.autocast,
        sizes={} if use.compiled else use.sizes,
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
    masks = {id(use): [use.fit.chosen] if by_token else answers_of(use) for use in heads if use.fit}
    total = sum(int(mask.sum()) if by_token else 1 for each in masks.values() for mask in each)
    subject_total = sum(float(fit.weights.sum()) for backward in every for fit in backward.fits)
    balance_factor = _balance_factor(objective, heads, subject_total, len(ranks[0]))

    loss = 0.0
    for backward in every:
        weights = {
            id(use): _mean_weights(
                masks[id(use)], use.fit.targets, objective.weighting, max(total, 1)
            )
            for use in backward.uses
            if use.fit is not None
        }
        had = sum(float(fit.weights.sum()) for fit in backward.fits)
        ratio = sum(float(each.sum()) for each in weights.values()) / had if had else 0
        for use in backward.uses:
            if use.fit is not None:
                loss += (
                    float((weights[id(use)] * use.fit.losses).sum())
                    + use.balance * use.balance_weight * balance_factor
                )
            if use.fit is None or use.head == "inner":
                objective.calls.append(_as_it_was(use, ratio))
                continue
            objective.calls.append(
                _call(
                    use,
                    targets=use.fit.targets,
                    weights=weights[id(use)],
                    form=use.fit.form,
                    balance_weight=use.balance_weight * balance_factor,
                    logits=use.logits,
                )
            )
    only_heads = all(use.fit is not None for backward in every for use in backward.uses)
    objective.loss = loss if total and only_heads and not hints.given else None
    if any(use.balance_weight for use in heads):
        objective.name += " with balancing"
    pieces = hints.given or (_pieces_of(heads, hints, objective) if only_heads else [])
    objective.pieces = _as_a_mean(pieces, objective.weighting)
    _warn_of_targets(objective, heads, hints)


def _balance_factor(
    objective: Objective, heads: Sequence[Use], subject_total: float, passes: int
) -> float:
    """What turns the subject's weights of the balancing terms into the right ones."""
    found = sum(use.balance_weight for use in heads)
    if not found or not subject_total:
        return 0
    setting = heads[0].balance_setting
    if passes > 1 and math.isclose(found / subject_total, passes * setting, rel_tol=0.02):
        objective.warnings.append(
            f"the routers' balancing loss is not divided by the {passes} micro-batches, so it weighs "
            f"{passes} times router_aux_loss_coef"
        )
        return setting / found
    return (
        setting / found
        if math.isclose(found / subject_total, setting, rel_tol=0.02)
        else 1 / subject_total
    )


def _define_dpo(objective: Objective, every: Sequence[Backward], hints: Hints) -> None:
    """Each answer's weight follows from the subject's own margin, and the loss is linear around it."""
    found = [each.preference for each in every if each.preference is not None]
    pairs = sum(each.pairs for each in found)
    objective.name, objective.loss = f"DPO with beta {found[0].beta:.2g}", 0
    heads = []
    for backward, preference in zip(every, found, strict=True):
        ratio = 1 / (pairs * preference.weight)
        objective.loss += ratio * backward.value
        objective.loss_offset += ratio * backward.value
        for use in backward.uses:
            if use.fit is None:
                objective.calls.append(_as_it_was(use, ratio))
                objective.loss = math.nan
                continue
            weights = torch.zeros_like(use.fit.weights)
            for mask in answers_of(use):
                weights[mask] = ratio * (use.fit.common_weight(mask) or 0)
            objective.loss_offset -= float((weights * use.fit.losses).sum())
            objective.calls.append(_call(use, targets=use.fit.targets, weights=weights))
            heads.append(replace(use, fit=replace(use.fit, weights=weights)))
    if math.isnan(objective.loss):
        objective.loss = None
    else:
        objective.pieces = _pieces_of(heads, hints, objective)
    if not all(each.reference_seen for each in found):
        objective.notices.append(
            "no reference model ran beside the policy, so its log-probabilities are taken as given"
        )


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
        if all(_splits(use, own, hints) for use, own in zip(uses, targets, strict=True)):
            pieces = [
                each
                for use, own in zip(uses, targets, strict=True)
                for each in split_batch(_batch(use), own)
            ]
            objective.pieces = _as_a_mean(pieces, objective.weighting)
    return objective


def _batch(use: Use) -> dict[str, Any]:
    """Its arguments, where a model of the user's own calls its first one something else."""
    return {"input_ids": next(iter(use.named.values()), None)} | use.named


def _is_text(use: Use) -> bool:
    ids = use.named.get("input_ids")
    others = {key: each for key, each in use.named.items() if key not in _TEXT_ARGUMENTS}
    return torch.is_tensor(ids) and not any(True for _ in models.tensors_in(others))


def _splits(use: Use, targets: Any, hints: Hints) -> bool:
    """Whether the batch must give what its documents give one at a time."""
    batch = _batch(use)
    ids = batch["input_ids"]
    if use.module != "" or use.head == "inner" or use.balance_weight or not torch.is_tensor(ids):
        return False
    if ids.is_floating_point() or ids.dim() != 2 or ids.shape != targets.shape:
        return False
    library = models.is_causal_language_model(hints.model)
    chosen, layout = targets != IGNORED, layout_of(batch)
    next_tokens = (targets[:, :-1] == layout.ids[:, 1:])[chosen[:, :-1]].all()
    usual = _is_text(use) and not models.is_from_transformers(hints.model) and next_tokens
    if not (hints.has_logits or usual or (library and _is_text(use))):
        return False
    config = getattr(hints.model, "config", None)
    if library and any(
        "expert" in key and type(n) is int and n > 1 for key, n in vars(config).items()
    ):
        return False  # a near tie between experts would fall otherwise
    if layout.sees_next.any() and not (layout.sees_next & chosen).any():
        return False  # a prompt that attends both ways
    if layout.is_left_padded():
        relative = batch.get("position_ids") is not None or any(
            "rope" in key for key in vars(config or use)
        )
        return relative and not (chosen & ~layout.real).any()
    return True


def _pieces_of(heads: Sequence[Use], hints: Hints, objective: Objective) -> list[Piece]:
    fits = [(use, use.fit) for use in heads if use.fit is not None]
    if not all(_splits(use, fit.targets, hints) for use, fit in fits):
        return []
    pieces = [
        each
        for use, fit in fits
        for each in split_batch(_batch(use), fit.targets, fit.weights, use.logits)
    ]
    lost = sum(int(fit.chosen.sum()) for _, fit in fits) - sum(
        int((each.targets != IGNORED).sum()) for each in pieces
    )
    if lost:
        objective.warnings.append(
            "some targets are padding, or the first token of another document; give those the label -100"
        )
    return pieces


def _warn_of_targets(objective: Objective, heads: Sequence[Use], hints: Hints) -> None:
    if not models.is_causal_language_model(hints.model):
        return
    matches: Counter[int] = Counter()
    total = 0
    for use in heads:
        if (
            use.fit is None
            or not _is_text(use)
            or use.named["input_ids"].shape != use.fit.targets.shape
        ):
            continue
        layout, targets = layout_of(use.named), use.fit.targets
        inner = use.fit.chosen[:, :-2]
        total += int(inner.sum())
        for ahead in range(3):
            matches[ahead] += int(
                (targets[:, :-2] == layout.ids.roll(-ahead, 1)[:, :-2])[inner].sum()
            )
        if (use.fit.chosen & ~layout.real & layout.real.roll(-1, 1))[:, :-1].any():
            objective.warnings.append(
                "a left-padded row's first token is predicted from padding; give it the label -100"
            )
    for ahead, what in (
        (0, "its own input token: the labels were not shifted"),
        (2, "the token after the next: the labels were shifted twice"),
    ):
        if total > 8 and matches[ahead] == total > matches[1]:
            objective.warnings.append(f"each position's target is {what}")
