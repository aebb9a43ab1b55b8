"""Reads how a loss weighs its terms: from the root of its graph, through the scalar operators, to
each reduction. The gradient that arrives there is that reduction's weight."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch.autograd.graph import Node

from ..support.formats import roundoff
from .layouts.parts import local
from .nodes import Edge, inputs_of, result_of, saved, signed

Reduction = Literal["mean", "sum", "of_means", "other"]
#: Where a Function's node says how it reduces, and how many terms.
FUSED_MARK = "twinstep.reduction"

_ADDING = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "Alias", "View", "Reshape", "Squeeze")
_LINEAR = (*_ADDING, "Unsqueeze", "Select", "Expand", "NanToNum")
_MASK_DEPTH = 6  # operators before a sum, within which its mask is looked for
_LIKENESS_DEPTH = 3  # operators before a reduction, by which two are told to be alike


@dataclass(frozen=True)
class Term:
    """harness/spec/loop_evidence.h explains the fields."""

    place: str = ""
    name: str = ""
    reduction: Reduction = "other"
    weight: float = 1
    count: float = 1
    other_counts: dict[str, float] = field(default_factory=dict)
    per_example: float = 1
    factors: tuple[float, ...] = ()
    divisors: tuple[float, ...] = ()
    computed: bool = False
    roundoff: float = 0


def _short_name(node: Node) -> str:
    return str(node.name().partition("Backward")[0])


def _likeness(node: Node, depth: int = _LIKENESS_DEPTH) -> str:
    """The names of its first operands' operators. Moves differ with the batch's shape."""
    inputs = inputs_of(node)
    if not inputs or depth == 0:
        return ""
    if _short_name(node) in ("View", "UnsafeView", "Clone", "ToCopy", "Slice", "Alias"):
        return _likeness(inputs[0][0], depth)
    return f"{_short_name(node)} {_likeness(inputs[0][0], depth - 1)}"


def _constant_of(node: Node) -> object:
    """The operand of a product or a quotient that gets no gradient."""
    return saved(node, "self" if node.next_functions[0][0] is None else "other")


def _nll_count(node: Node) -> float | None:
    if (targets := saved(node, "target")) is None:
        return None
    live = local(targets)[local(targets) != signed(node._saved_ignore_index)]
    classes = saved(node, "weight")
    return float(len(live) if classes is None else classes[live].double().sum())


def _mask_sum(edge: Edge, depth: int = _MASK_DEPTH) -> float | None:
    """How many of a tensor's elements are live, or the sum of the weights that they were given."""
    node, name = edge[0], _short_name(edge[0])
    if name.startswith("NllLoss"):
        return _nll_count(node)
    mask = None
    if name == "Mul" and len(inputs_of(node)) == 1:
        mask = _constant_of(node)
    elif name == "MaskedFill" and (hidden := saved(node, "mask")) is not None:
        mask = ~hidden
    elif name == "Where" and len(inputs_of(node)) == 1:
        mask = saved(node, "condition")
        mask = ~mask if mask is not None and node.next_functions[0][0] is None else mask
    if isinstance(mask, torch.Tensor) and mask.numel() > 1:
        return float(local(mask).double().mean()) * math.prod(result_of(edge).shape)
    if depth == 0 or name not in (*_LINEAR, "ReshapeAlias", "Mul", "Div", "Sum"):
        return None
    sums = (_mask_sum(each, depth - 1) for each in inputs_of(node))
    return next((each for each in sums if each is not None), None)


def _nanmean_count(node: Node) -> int | None:
    """`nanmean` has no node of its own. It divides a `nansum` by the number of its terms."""
    inputs = inputs_of(node)
    if [_short_name(each[0]) for each in inputs] != ["Nansum"] or result_of(inputs[0]).shape:
        return None
    if (terms := saved(inputs[0][0], "self")) is None:
        return None
    count = int((~local(terms).isnan()).sum())
    return count if saved(node, "other") == count else None


def _reduction_at(node: Node) -> Term | None:
    """With the weight that each element has in the node's result."""
    name, inputs = _short_name(node), inputs_of(node)
    if (fused := node.metadata.get(FUSED_MARK)) is not None:
        reduction, count = fused
        weight = 1 / max(count, 1) if reduction == "mean" else 1
        return Term(reduction=reduction, weight=weight, count=count)
    if name == "Div" and (count := _nanmean_count(node)):
        return Term(reduction="mean", weight=1 / count, count=count)
    code = getattr(node, "_saved_reduction", 0)  # of PyTorch's losses
    if not inputs or not (code or name in ("Mean", "Sum", "Nansum", "Dot")):
        return None
    shape = result_of(inputs[0]).shape
    if not shape and not code:
        return None
    size: float = math.prod(shape)
    is_mean = code == 1 or name == "Mean"
    live = _nll_count(node) if name.startswith("NllLoss") else _mask_sum(inputs[0])
    if name.startswith("NllLoss"):
        if live is None:
            return Term()
        size = live
    per_example = size / shape[0] if live is None and size and shape else 1
    if is_mean:
        weight = 1 / size if size else 0
        return Term(reduction="mean", weight=weight, count=size, per_example=per_example)
    if name == "Sum" and _short_name(inputs[0][0]) == "Mean":  # x.mean(0).sum()
        before = result_of(inputs_of(inputs[0][0])[0]).shape
        if any(signed(dim) % len(before) == 0 for dim in inputs[0][0]._saved_dim):
            return Term(reduction="mean", weight=1 / before[0], count=before[0])
    counts: dict[str, float] = {
        f"first {n} dimensions": math.prod(shape[:n]) for n in range(1, len(shape) + 1)
    }
    count = size if live is None else live
    return Term(reduction="sum", count=count, other_counts=counts, per_example=per_example)


def _past_scalar(edge: Edge, path: Term) -> list[tuple[Edge, Term]] | None:
    """The operands of an operator that is linear in scalars, each with the way to it."""
    node, name = edge[0], _short_name(edge[0])
    inputs = inputs_of(node)
    scalars = [each for each in inputs if math.prod(result_of(each).shape) == 1]
    if hasattr(node, "_forward_cls") and "Compiled" not in name:  # a wrapper hands the loss on
        aligned = len(inputs) == len(node._input_metadata) and inputs[edge[1]] in scalars
        return [(inputs[edge[1]], path)] if aligned else None
    if not inputs or scalars != inputs:
        return None
    if name in _LINEAR or name in ("Mean", "Sum"):
        return [(each, path) for each in inputs]
    if len(inputs) > 1 or not (name == "Mul" or (name == "Div" and node.next_functions[0][0])):
        return None
    if (constant := _constant_of(node)) is None:
        return [(inputs[0], replace(path, computed=True))]
    tensor = torch.as_tensor(local(constant), dtype=None if torch.is_tensor(constant) else float)
    value = float(tensor)
    # A number of Python is saved in fp64.
    computed = tensor.dtype != torch.float64 and not value.is_integer()
    key = "factors" if name == "Mul" else "divisors"
    numbers = getattr(path, key) + (value,) * (value != 1)
    path = replace(path, roundoff=max(path.roundoff, _roundoff_of(tensor.dtype)))
    return [(inputs[0], replace(path, computed=path.computed or computed, **{key: numbers}))]


def _roundoff_of(dtype: torch.dtype) -> float:
    return roundoff(dtype if dtype.is_floating_point else torch.float32)


def _ends(roots: Sequence[Edge]) -> Iterator[tuple[Edge, Term]]:
    """The reductions, and the operators beyond which the loss is not linear."""
    waiting, seen = [(root, Term()) for root in reversed(roots)], set()
    while waiting:
        edge, path = waiting.pop()
        if edge in seen or hasattr(edge[0], "variable"):
            continue
        seen.add(edge)
        path = replace(path, roundoff=max(path.roundoff, _roundoff_of(result_of(edge).dtype)))
        found = _reduction_at(edge[0])
        if found is None and (operands := _past_scalar(edge, path)) is not None:
            waiting += reversed(operands)
            continue
        found = found or Term(reduction="of_means" if _is_of_means(edge[0]) else "other")
        way = {key: getattr(path, key) for key in ("factors", "divisors", "computed", "roundoff")}
        yield edge, replace(found, place=_likeness(edge[0]), name=_short_name(edge[0]), **way)


def _is_of_means(node: Node, depth: int = _LIKENESS_DEPTH) -> bool:
    inputs = inputs_of(node)
    if (found := _reduction_at(node)) is not None:
        return found.reduction == "mean"
    scalars = all(math.prod(result_of(each).shape) == 1 for each in inputs)
    return bool(inputs and scalars and depth) and all(_is_of_means(e[0], depth - 1) for e in inputs)


class TermReader:
    """Make it before backward runs, and read `terms` afterwards."""

    def __init__(self, stack: ExitStack, roots: Sequence[Edge]) -> None:
        scalars = [root for root in roots if math.prod(result_of(root).shape) == 1]
        self._ends = dict(_ends(scalars))
        self._gradients: dict[Edge, torch.Tensor | None] = {}
        for edge in self._ends:

            def keep(gradients: Sequence[torch.Tensor | None], edge: Edge = edge) -> None:
                gradient = gradients[edge[1]]
                self._gradients[edge] = None if gradient is None else gradient.detach().clone()

            stack.callback(edge[0].register_prehook(keep).remove)

    @property
    def terms(self) -> list[Term]:
        return [
            replace(term, weight=term.weight * float(local(gradient)))
            for edge, term in self._ends.items()
            if (gradient := self._gradients.get(edge)) is not None
        ]


def _share_of(term: Term) -> float | None:
    """What a mean weighs in all. A sum that is divided by its own count is one."""
    if term.reduction == "sum":
        counts = (term.count, *term.other_counts.values())
        own = next((each for each in counts if each in term.divisors), None)
        return None if own is None else abs(term.weight) * own
    return None if term.reduction == "other" else abs(term.weight) * term.count


def merged(terms: Sequence[Term]) -> list[Term]:
    """Terms that are made alike within one pass may be its examples, its layers or the two sides of
    a symmetric loss. So they count as one, whose elements cannot be told apart."""
    groups: dict[str, list[Term]] = {}
    for term in terms:
        groups.setdefault(term.place, []).append(term)
    found = []
    for first, *others in groups.values():
        shares = [_share_of(each) for each in (first, *others)]
        whole = replace(
            first,
            reduction="other" if None in shares else "of_means",
            weight=sum(each or 0 for each in shares) or first.weight,
            count=1,
            other_counts={},
        )
        # Two means that are added are two terms, each of which may lack its division.
        alike = others and all(each == shares[0] for each in shares) and shares[0] == 1
        found.append(replace(whole, weight=1) if alike else whole if others else first)
    return found
