"""Tells whether a backward pass began from a loss that Twinstep can define.

The operators say what each term weighs, and which settings the formula may have. The formula is
then computed from the subject's own outputs, and must give the loss's value.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ...support.call_sites import definition_of
from ...support.documents import IGNORED, shifted
from ...support.formats import roundoff
from ...trace.findings import Law
from ..cross_entropy import Form, Known, Reading, written_forms
from ..evidence import Backward, Use, answers_of
from ..options import Weighting
from ..passes import Pass
from ..terms import Term, merged
from .heads import Head
from .preference import recognise_dpo

# A value that is this many times its tolerance cannot agree with the formula by chance.
# Below that, a learnt batch gives nearly the same value and gradient under any loss, and only the
# operators can tell which it is.
_TELLING = 1000


@dataclass(frozen=True)
class Clues:
    """What the graph shows of the loss's code."""

    factors: Sequence[tuple[float, bool]]
    only_picks: bool  # from a log-softmax, as plain cross-entropy does
    unit: float  # the roundoff of its arithmetic
    log_sigmoid_inputs: Sequence[torch.Tensor]
    without_gradient: Sequence[Pass]  # as a reference model's are


def recognise(backward: Backward, heads: Mapping[Use, Head], clues: Clues) -> None:
    """Fills in `backward` and its uses, if it is one."""
    if all(head.kind == "fused" for head in heads.values()):
        return _as_the_library_defines(backward, heads)
    if any(head.kind == "fused" or not head.gradient.isfinite().all() for head in heads.values()):  # type: ignore[union-attr]
        return None
    count = backward.terms[0].count if backward.terms and len(heads) == 1 else 0
    candidates = [list(head.likely_targets(use.named, count)) for use, head in heads.items()]
    for use, own in zip(heads, candidates, strict=True):
        use.likely_targets = own[0] if own else None
    if not any(head.gradient.any() for head in heads.values()):  # type: ignore[union-attr]
        return _without_targets(backward, heads)

    classes = next(iter(heads.values())).value.shape[-1]
    tried: list[tuple[torch.Tensor, ...]] = []
    for targets in reversed(list(zip(*map(reversed, candidates), strict=False))):
        if not any(all(map(torch.equal, targets, other)) for other in tried):
            tried.append(targets)
    unexplained = []
    for targets in tried if classes > 1 else ():
        for form in written_forms(clues.factors, classes):
            readings = {
                use: head.read(own, form, clues.unit)
                for (use, head), own in zip(heads.items(), targets, strict=True)
            }
            if _is_cross_entropy(backward, readings, clues, may_differ=False):
                return _keep_the_labels(backward, heads)
            unexplained.append(readings)
        if recognise_dpo(backward, readings, clues.log_sigmoid_inputs, clues.without_gradient):
            return None
    # Only now, since at the first weights any targets come near the right value by chance.
    if any(_is_cross_entropy(backward, each, clues, may_differ=True) for each in unexplained):
        _keep_the_labels(backward, heads)
    return None


def _shapes(
    readings: Mapping[Use, Reading], weighting: Weighting
) -> tuple[dict[Use, torch.Tensor], int]:
    """Each target's weight if each token, or each document, weighs 1; and the number of those."""
    shapes, count = {}, 0
    for use, reading in readings.items():
        shapes[use] = (reading.targets != IGNORED).double()
        answers = answers_of(use, reading.targets) if weighting == "sequence" else ()
        for mask in answers:
            shapes[use][mask] /= int(mask.sum())
        count += len(answers) if weighting == "sequence" else int(shapes[use].sum())
    return shapes, count


def _weights_by_operators(backward: Backward, form: Form, count: int) -> Iterator[Term]:
    items = {use.named.get("num_items_in_batch") for use in backward.uses} - {None}
    for term in backward.terms:
        weight = abs(term.weight)
        if term.reduction == "other":  # a kernel, which may divide inside
            yield from (replace(term, weight=weight / float(n)) for n in (count, 1, *items))  # type: ignore[arg-type]
        else:
            yield from (replace(term, weight=weight / n) for n in {1, 1 - form.smoothing})


def _is_cross_entropy(
    backward: Backward, readings: Mapping[Use, Reading], clues: Clues, may_differ: bool
) -> bool:
    """With `may_differ`, the gradient need not be the formula's; the judge then says so."""
    form, uses = next(iter(readings.values())).form, list(readings)
    balanced = any(use.balance for use in uses)
    if not balanced and len(merged(backward.terms)) > 1 + (form.smoothing > 0) + (form.z_loss > 0):
        return False
    unit = max([clues.unit, *(term.roundoff for term in backward.terms)])
    is_written = clues.only_picks and len(backward.terms) == 1
    for weighting in ("token", "sequence"):
        shapes, count = _shapes(readings, weighting)
        total = sum(float((shapes[use] * readings[use].losses).sum()) for use in uses)
        if not count or not backward.terms or not math.isfinite(total):
            continue
        is_learnt = total <= _TELLING * 4 * roundoff(torch.float32) * count
        if is_learnt and not is_written:
            continue
        terms = list(_weights_by_operators(backward, form, count))
        is_sharp = unit == roundoff(torch.float32) and not is_learnt
        if is_sharp and not balanced:  # its weights may be applied target by target
            terms.append(replace(terms[0], weight=backward.value / total))
        for number, term in enumerate(terms):
            weights = {use: term.weight * shape for use, shape in shapes.items()}
            slack = 4 * unit * term.weight * (total + count)
            balances = _balance_weights(uses, weights, backward.value - term.weight * total, slack)
            if balances is None or not term.weight > 0:
                continue
            # What has the formula's operators and value should have its gradient too. The value
            # alone says little: at the first weights, related losses come near it by chance.
            by_value = may_differ and is_sharp and is_written and number < len(terms) - 1
            if by_value or all(readings[use].explains(weights[use]) for use in uses):
                if not backward.weightings:
                    for use, balance in zip(uses, balances, strict=True):
                        use.known, use.balance_weight = readings[use].known(weights[use]), balance
                backward.weightings[weighting] = replace(
                    term, count=count, roundoff=max(unit, term.roundoff)
                )
                break
    return bool(backward.weightings)


def _balance_weights(
    uses: Sequence[Use], weights: Mapping[Use, torch.Tensor], rest: float, slack: float
) -> list[float] | None:
    """Those with which the routers' losses make up the `rest` of the value: as their gradients
    show them, or else as the config gives them, if they got no gradient."""
    shown = [use.balance_weight for use in uses]
    meant = [use.balance_setting * float(weights[use].sum()) for use in uses]
    for candidate in (shown, meant):
        terms = [weight * use.balance for weight, use in zip(candidate, uses, strict=True)]
        rounding = sum(
            2 * use.balance_roundoff * abs(t) for use, t in zip(uses, terms, strict=True)
        )
        if abs(rest - sum(terms)) <= slack + rounding:
            return candidate
    return None


def _keep_the_labels(backward: Backward, heads: Mapping[Use, Head]) -> None:
    """The library's own loss is defined by the labels, whatever it really used. Some models, such
    as BART's decoder, leave the shift to their caller."""
    for use, head in heads.items():
        assert use.known is not None
        targets = use.known.targets
        if head.labelled is None or "loss" not in use.cotangents or targets.equal(head.labelled):
            continue
        ids, labels = (_like(use.named.get(key), targets) for key in ("input_ids", "labels"))
        if targets.equal(shifted(head.labelled)):
            _blame(backward, use, "wrong-labels", "the model shifts its labels twice")
        if labels is None or not targets.equal(labels):
            weight, total = float(use.known.weights.max()), float(use.known.losses.sum())
            use.known = _uniform(head.labelled, weight, total, use.known.form)
        elif ids is not None and (targets == ids)[targets != IGNORED].all():
            hint = "each position's target is its own input: the model does not shift its labels"
            _blame(backward, use, "sees-future", hint)


def _like(argument: object, targets: torch.Tensor) -> torch.Tensor | None:
    return argument.cpu().reshape_as(targets) if isinstance(argument, torch.Tensor) else None


def _blame(backward: Backward, use: Use, cause: str, hint: str) -> None:
    site = definition_of(use.module)
    backward.laws.append(Law(cause, "loss", "targets", hint, error=1, module="", site=site))


def _uniform(targets: torch.Tensor, weight: float, total_loss: float, form: Form) -> Known:
    chosen = (targets != IGNORED).double()
    return Known(targets, weight * chosen, chosen * total_loss / max(float(chosen.sum()), 1), form)


def _without_targets(backward: Backward, heads: Mapping[Use, Head]) -> None:
    if all(head.labelled is None or (head.labelled == IGNORED).all() for head in heads.values()):
        for use, head in heads.items():
            shape = head.value.shape[:-1] if head.labelled is None else head.labelled.shape
            use.known = _uniform(torch.full(shape, IGNORED), 0, 0, Form())
        backward.weightings = dict.fromkeys(("token", "sequence"), Term(weight=0, count=0))


def _as_the_library_defines(backward: Backward, heads: Mapping[Use, Head]) -> None:
    """A kernel that gives no logits stands for the library's loss: a sum, over a count."""
    if len(heads) > 1 or not backward.terms:
        return
    ((use, head),) = heads.items()
    assert head.labelled is not None and head.gradient is not None
    if not math.isclose(backward.value, float(head.value * head.gradient), rel_tol=1e-2):
        return
    count = int((head.labelled != IGNORED).sum())
    divisor = float(use.named.get("num_items_in_batch") or max(count, 1))  # type: ignore[arg-type]
    form = Form(*(use.named.get(key) or 0 for key in ("label_smoothing", "lse_square_scale")))  # type: ignore[arg-type]
    weight = float(head.gradient) / divisor
    use.known = _uniform(head.labelled, weight, float(head.value) * divisor, form)
    use.likely_targets, use.balance_weight = head.labelled, 0
    backward.weightings["token"] = replace(backward.terms[0], weight=weight, count=count)
