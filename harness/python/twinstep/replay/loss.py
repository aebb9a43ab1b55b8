"""From a step's backward passes, what its gradient should be: documents, or calls to repeat."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace

import torch

from ..capture.cross_entropy import Form
from ..capture.evidence import Backward, Use, answers_of
from ..capture.options import Weighting
from ..capture.terms import Term, merged
from ..support.documents import IGNORED, Piece, split_batch
from ..trace.findings import Mistake
from . import text
from .model import Replay

Ranks = Sequence[Sequence[Backward]]


@dataclass
class Objective:
    name: str = "cross-entropy"
    #: Twinstep has no formula for it, so `calls` take its gradient at the outputs as it came.
    as_written: bool = False
    undecided: str = ""
    weighting: Weighting = "token"
    form: Form = field(default_factory=Form)
    calls: list[Replay] = field(default_factory=list)
    direct: list[dict[str, torch.Tensor]] = field(default_factory=list)  # of each backward
    #: Each backward, with what its gradient is to be multiplied by.
    factors: list[tuple[Backward, float]] = field(default_factory=list)
    #: Where unequal weights are accepted, the truth has them too: each backward's, over the mean.
    kept_weights: dict[Backward, float] = field(default_factory=dict)
    #: The right gradient is not their sum, since the loss is wrong within a backward.
    reweighs: bool = False
    #: Of each balancing loss: its gradient times that factor, the right one, and its roundoff.
    balances: list[tuple[float, float, float]] = field(default_factory=list)
    #: The same step, one document at a time, where it is text. Their weights are as they should be.
    pieces: list[Piece] = field(default_factory=list)
    declared: list[Piece] = field(default_factory=list)  # what the labels say, for the stage `data`
    is_packed: bool = False
    terms: list[dict[str, object]] = field(default_factory=list)  # as a trace has them
    loss: float | None = None  # as the subject's outputs give it
    loss_offset: float = 0
    warnings: list[Mistake] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Hints:
    """What the user has said, or the model allows."""

    model: torch.nn.Module
    weighting: Weighting | None = None
    given: Sequence[Piece] = ()  # by add_batch
    targets: Sequence[torch.Tensor] = ()  # by add_targets, one for each backward
    has_loss: bool = False
    names_variables: bool = False  # that loss does, in place of taking logits and targets
    has_logits: bool = False  # a way to run one document
    accept: Collection[str] = ()

    @property
    def accepts_unequal_weights(self) -> bool:
        return "mean-of-means" in self.accept or "unequal-weights" in self.accept


def objective_of(ranks: Ranks, loss_scale: float, hints: Hints) -> Objective:
    every = [backward for rank in ranks for backward in rank]
    uses = [use for backward in every for use in backward.uses]
    objective = Objective(declared=list(hints.given) or text.labelled_pieces(uses))
    if hints.has_loss:
        return _with_own_loss(objective, uses, hints)

    reaching = [[each for each in rank if each.reaches_weights] for rank in ranks]
    if hints.given and not uses:  # no call was seen, so the declared documents are all there is
        reaching = [[] for _ in ranks]
    elif (weighting := _weighting_of(reaching, loss_scale, hints)) is None:
        return _as_written(objective, ranks, loss_scale)
    else:
        objective.weighting = hints.weighting or weighting
        if weighting == objective.weighting:
            _add_terms(objective, reaching, loss_scale, hints)
    if any(each.preference for each in every):
        _define_dpo(objective, [each for rank in reaching for each in rank], hints)
    else:
        _define_cross_entropy(objective, reaching, hints)
    return objective


def _add_terms(objective: Objective, ranks: Ranks, loss_scale: float, hints: Hints) -> None:
    terms = {each: each.weightings[objective.weighting] for rank in ranks for each in rank}
    weights = {each: term.weight * each.factor for each, term in terms.items() if term.count}
    if hints.accepts_unequal_weights and not _alike([*weights.values()], terms.values()):
        counts = {each: terms[each].count for each in weights}
        fair = sum(weights[each] * counts[each] for each in weights) / sum(counts.values())
        objective.kept_weights = {each: weight / fair for each, weight in weights.items()}
    for rank, backwards in enumerate(ranks):
        for each in backwards:
            miscounts = text.miscounts(each, objective.weighting)
            term = replace(terms[each], place="formula", name="the loss", other_counts=miscounts)
            evidence = _evidence(term, each, rank, loss_scale, alone=True)
            objective.terms.append(evidence | {"kept": bool(objective.kept_weights)})


def _alike(values: Sequence[float], terms: Iterable[Term]) -> bool:
    """To within the rounding of those terms' weights."""
    doubt = 4 * max((each.roundoff for each in terms if each.count), default=0)
    return not values or max(values) - min(values) <= doubt * max(values)


def _weighting_of(ranks: Ranks, loss_scale: float, hints: Hints) -> Weighting | None:
    """None unless the passes are all of one known loss, and look like the parts of one batch."""
    declared = hints.weighting
    every = [backward for rank in ranks for backward in rank]
    uses = [use for each in every for use in each.uses]
    forms = {use.known.form for use in uses if use.known is not None and use.known.chosen.any()}
    if len(forms) > 1 or len({each.preference is None for each in every}) != 1:
        return None
    common = [
        w for w in (declared, "token", "sequence") if w and all(w in e.weightings for e in every)
    ]
    if not common or any(use.dropped for use in uses):
        return None
    if declared:
        return common[0]

    for weighting in common:
        parts = {each: term for each in every if (term := each.weightings[weighting]).count}
        weights = {each: term.weight * each.factor for each, term in parts.items()}
        shares = [weights[each] * term.count for each, term in parts.items()]
        # Whole means from different lines are different losses, as a GAN's two are.
        if len({each.site for each in parts}) > 1 and _alike([loss_scale, *shares], parts.values()):
            return None
        by_rows = [share / _examples_of(each) for share, each in zip(shares, parts, strict=True)]
        likenesses = [[*weights.values()], shares, by_rows]
        if hints.accepts_unequal_weights:  # means over a wrong count are a second fault
            miscounts = {each: text.miscounts(each, weighting) for each in parts}
            likenesses += [
                [weights[each] * counts.get(name, 0) for each, counts in miscounts.items()]
                for name in next(iter(miscounts.values()), ())
            ]
        if any(_alike(each, parts.values()) for each in likenesses):
            return weighting
    return None


def _examples_of(backward: Backward) -> int:
    return max((text.examples_in_call(use) for use in backward.uses), default=1)


def _stated_count(use: Use) -> float:
    count = use.named.get("num_items_in_batch")
    return float(count) if isinstance(count, int | float | torch.Tensor) else 0


def _evidence(
    term: Term, backward: Backward, rank: int, loss_scale: float, alone: bool
) -> dict[str, object]:
    factors = list(term.factors)
    if loss_scale in factors:
        factors.remove(loss_scale)
    return asdict(term) | {
        "weight": term.weight * backward.factor / loss_scale,
        "factors": factors,
        "rank": rank,
        "examples": _examples_of(backward),
        "alone": alone,
        "lost": backward.lost,
        "stated_count": max(map(_stated_count, backward.uses), default=0),
    }


def _as_written(objective: Objective, ranks: Ranks, loss_scale: float) -> Objective:
    objective.name, objective.as_written = "its own loss", True
    every = [backward for rank in ranks for backward in rank]
    # A loss on detached outputs shows its weights there, unless a later scalar changes them.
    later = (term for each in every if each.reaches_weights for term in each.terms)
    has_terms = any(term.reduction != "sum" or term.weight != 1 for term in later)
    places: dict[tuple[str, str], int] = {}
    for rank, backwards in enumerate(ranks):
        for number, backward in enumerate(backwards):
            # Detached outputs are those of the passes that their gradient is sent into next.
            passes = next((each for each in backwards[number:] if each.uses), backward)
            share = backward.factor / (len(ranks) * loss_scale)
            objective.factors.append((backward, share))
            objective.calls += [_as_it_was(use, share) for use in backward.uses]
            objective.direct.append({key: share * g.double() for key, g in backward.direct.items()})
            terms = merged(backward.terms) if backward.reaches_weights or not has_terms else []
            for term in terms:
                place = places.setdefault((backward.site, term.place), len(places) + 1)
                term = replace(term, place=str(place), name=f"the loss's {term.name} operator")
                alone = len(backward.terms) == 1
                evidence = _evidence(term, backward, rank, loss_scale, alone)
                objective.terms.append(
                    evidence | {"examples": _examples_of(passes), "lost": passes.lost}
                )
    return objective


def _call(use: Use) -> Replay:
    return Replay(
        path=use.module,
        args=use.args,
        kwargs=use.kwargs,
        buffers=use.buffers,
        modes=use.modes,
        autocast=use.autocast,
        sizes={} if use.compiled else use.sizes,
        choices=use.choices,
        draws=use.draws,
        dropped=use.dropped,
    )


def _as_it_was(use: Use, factor: float) -> Replay:
    if (known := use.known) is not None and not use.cotangents:
        return replace(
            _call(use), targets=known.targets, weights=factor * known.weights, form=known.form
        )
    cotangents = {key: factor * each.double() for key, each in use.cotangents.items()}
    return replace(_call(use), cotangents=cotangents)


def _mean_weights(
    masks: Sequence[torch.Tensor], like: torch.Tensor, weighting: Weighting, total: int
) -> torch.Tensor:
    """`masks` are the documents' targets, and `total` the step's targets or documents."""
    weights = torch.zeros_like(like, dtype=torch.float64)
    for mask in masks:
        weights[mask] = 1 / (total * (int(mask.sum()) if weighting == "sequence" else 1))
    return weights


def _as_a_mean(pieces: Sequence[Piece], weighting: Weighting) -> list[Piece]:
    masks = [[mask] * bool(mask.any()) for mask in (each.targets != IGNORED for each in pieces)]
    counts = [int(mask.sum()) if weighting == "token" else 1 for own in masks for mask in own]
    return [
        replace(piece, weights=_mean_weights(own, piece.targets, weighting, sum(counts)))
        for piece, own in zip(pieces, masks, strict=True)
    ]


def _define_cross_entropy(objective: Objective, ranks: Ranks, hints: Hints) -> None:
    every = [backward for rank in ranks for backward in rank]
    heads = {use: use.known for each in every for use in each.uses if use.known is not None}
    objective.form = next((each.form for each in heads.values() if each.chosen.any()), Form())
    by_token = objective.weighting == "token"
    masks = {
        use: [known.chosen] if by_token else answers_of(use, known.targets)
        for use, known in heads.items()
    }
    total = sum(int(mask.sum()) if by_token else 1 for each in masks.values() for mask in each)
    kept = {use: objective.kept_weights.get(each, 1) for each in every for use in each.uses}
    right = {
        use: kept[use] * _mean_weights(masks[use], known.targets, objective.weighting, total or 1)
        for use, known in heads.items()
    }
    balance_factor = _balance_factor(objective, list(heads), len(ranks[0]), len(ranks))

    loss = 0.0
    for backward in every:
        # What lies before or inside a pass gets the same correction as its targets' weights.
        own = [use for use in backward.uses if use in heads]
        had = sum(float(heads[use].weights.sum()) for use in own)
        ratio = sum(float(right[use].sum()) for use in own) / (had or 1)
        objective.factors.append((backward, ratio))
        for use in backward.uses:
            balance_weight = use.balance_weight * balance_factor
            if balance_weight:
                had = ratio * use.balance_gradient
                objective.balances.append((had, balance_weight, use.balance_roundoff))
            if use in heads:
                objective.reweighs |= not right[use].allclose(ratio * heads[use].weights, atol=0)
                loss += float((right[use] * heads[use].losses).sum()) + use.balance * balance_weight
            if use not in heads or use.head == "inner":
                objective.calls.append(_as_it_was(use, ratio))
                continue
            call = replace(_call(use), targets=heads[use].targets, weights=right[use])
            objective.calls.append(
                replace(
                    call, form=heads[use].form, balance_weight=balance_weight, logits=use.logits
                )
            )
    only_heads = len(heads) == len(objective.calls)
    objective.loss = loss if total and only_heads and not hints.given else None
    if any(use.balance_weight for use in heads):
        objective.name += " with balancing"
    weighed = [replace(use, known=replace(heads[use], weights=right[use])) for use in heads]
    objective.pieces = _pieces_of(weighed, hints, objective) if only_heads else []
    if not objective.kept_weights:
        is_declared = hints.given and not any(use.draws for use in heads)
        pieces = hints.given if is_declared else objective.pieces
        objective.pieces = _as_a_mean(pieces, objective.weighting)
    about_targets = text.warnings_about_targets(list(heads), hints.model)
    objective.warnings += [Mistake("wrong-labels", each) for each in about_targets]


def _balance_factor(objective: Objective, heads: Sequence[Use], passes: int, ranks: int) -> float:
    """What turns the subject's weights of the balancing terms into the right ones. A coefficient
    that is not the config's, times the micro-batches or the ranks, is the script's own choice."""
    found = sum(use.balance_weight for use in heads)
    of_targets = sum(float(use.known.weights.sum()) for use in heads if use.known is not None)
    if not found or not of_targets:
        return 0
    setting = heads[0].balance_setting
    for times in (1, passes, ranks, passes * ranks):
        if math.isclose(found / of_targets, times * setting, rel_tol=0.02):
            if times > 1:
                message = (
                    f"the routers' balancing loss weighs {times} times router_aux_loss_coef: it is "
                    "not divided by the number of micro-batches or ranks"
                )
                objective.warnings.append(Mistake("not-divided", message))
            return setting / found
    return 1 / of_targets


def _define_dpo(objective: Objective, every: Sequence[Backward], hints: Hints) -> None:
    """An answer's weight follows from the subject's own margin. The loss is linear around that."""
    found = [each.preference for each in every if each.preference is not None]
    pairs = sum(each.weightings["token"].count for each in every)
    objective.name = f"DPO with beta {found[0].beta:.2g}"
    heads, loss, linear_part = [], 0.0, 0.0
    for backward in every:
        kept = objective.kept_weights.get(backward, 1)
        ratio = kept / (pairs * backward.weightings["token"].weight)
        loss += ratio * backward.value
        objective.factors.append((backward, ratio))
        for use in backward.uses:
            if use.known is None:
                objective.calls.append(_as_it_was(use, ratio))
                continue
            known = replace(use.known, weights=ratio * use.known.weights)
            linear_part += float((known.weights * known.losses).sum())
            objective.calls.append(
                replace(_call(use), targets=known.targets, weights=known.weights)
            )
            heads.append(replace(use, known=known, logits=None))
    objective.loss_offset = loss - linear_part
    if len(heads) == len(objective.calls):
        objective.loss, objective.pieces = loss, _pieces_of(heads, hints, objective)
    references = {each.reference for each in found}
    if "unseen" in references:
        objective.notices.append(
            "no reference model ran beside the policy, so its log-probabilities are taken as given"
        )
    if "the policy" in references:
        message = "DPO's reference model shares the weights that are trained"
        objective.warnings.append(Mistake("wrong-setting", message))


def _with_own_loss(objective: Objective, uses: Sequence[Use], hints: Hints) -> Objective:
    objective.name, objective.weighting = "your loss", hints.weighting or "token"
    targets = list(hints.targets) or [use.likely_targets for use in uses]
    if hints.names_variables:
        objective.calls = [replace(_call(use), variables=use.variables | use.named) for use in uses]
    elif hints.given and not any(use.draws for use in uses):
        objective.pieces = _as_a_mean(hints.given, objective.weighting)
    elif len(targets) != len(uses) or any(each is None for each in targets):
        objective.undecided = (
            "the targets of the given loss were not found; let it name the script's variables "
            "(docs/reference/commands.md)"
        )
    else:
        pairs = list(zip(uses, targets, strict=True))
        counted = [
            torch.ones(len(each), dtype=torch.bool) if each.is_floating_point() else each != IGNORED
            for _, each in pairs
        ]
        total = max(sum(int(each.sum()) for each in counted), 1)
        for (use, own), chosen in zip(pairs, counted, strict=True):
            objective.calls.append(
                replace(_call(use), targets=own, weights=chosen.double() / total)
            )
        if all(text.splits(use, own, hints.model, hints.has_logits) for use, own in pairs):
            pieces = [
                each
                for use, own in pairs
                for each in split_batch(text.batch_of(use), own, draws=use.draws)
            ]
            objective.pieces = _as_a_mean(pieces, objective.weighting)
    return objective


def _pieces_of(heads: Sequence[Use], hints: Hints, objective: Objective) -> list[Piece]:
    """Empty unless every pass can be run one document at a time."""
    known = [(use, use.known) for use in heads if use.known is not None]
    objective.is_packed = any(map(text.is_packed, heads))
    if objective.is_packed and "crosses-documents" in hints.accept:
        return []
    if all(text.splits(use, each.targets, hints.model, hints.has_logits) for use, each in known):
        return [
            piece
            for use, each in known
            for piece in split_batch(
                text.batch_of(use), each.targets, each.weights, use.logits, use.draws
            )
        ]
    if objective.is_packed:
        objective.notices.append(text.REPEATED_WHOLE)
    return []
