"""Follows gradients through the operators that run between backward and the update."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from ..support.operators import Arguments, Keywords, Mode, floats_in, name_of, written_by
from .layouts.parts import local

#: harness/spec/loop_evidence.h explains them.
Kind = Literal["constant", "cut", "clipping", "other", "unscaling", "unseen"]

_MOVES = ("clone", "_to_copy", "copy", "cat", "stack", "coalesce", "_coalesce", "_to_dense")
_LIMITS = ("clamp", "clamp_min", "clamp_max", "minimum", "maximum", "hardtanh")
_REDUCTIONS = ("norm", "sum", "mean", "max", "min", "dot", "var", "std", "_local_scalar_dense")
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale"


class Change(NamedTuple):
    kind: Kind
    factor: float = 1


@dataclass(frozen=True)
class History:
    """Of some memory that holds a gradient, or something that was computed from one."""

    changes: tuple[Change, ...] = ()
    before: torch.Tensor | None = None  # the gradient before the first change that is no constant
    first: torch.Tensor | None = None  # as backward left it, until an operator writes to it
    is_norm: bool = False  # or any other summary


_NORM = History(is_norm=True)


def _memory_of(tensor: torch.Tensor) -> tuple[torch.UntypedStorage, int, int] | None:
    tensor = local(getattr(tensor, "elem", tensor))  # of a collective that is still running
    tensor = tensor._values() if tensor.is_sparse else tensor
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return None
    span = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    begin = tensor.storage_offset() * tensor.element_size()
    return tensor.untyped_storage(), begin, begin + (max(span, 0) + 1) * tensor.element_size()


class ChangeWatch(Mode):
    """Gradients may be views of one buffer, so histories belong to ranges of a storage."""

    def __init__(self) -> None:
        super().__init__()
        self.factors: set[float] = set()  # all constants that met a gradient
        self._histories: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, int], History]] = (
            WeakKeyDictionary()
        )
        self._has_measured = False  # so a number of Python may have come from a norm
        self._copies = True
        self._process = os.getpid()

    def begin(
        self, gradients: Iterable[tuple[torch.Tensor, torch.Tensor | None]], whole: bool = True
    ) -> None:
        """Each with a copy, if there is one. Further copies are made only if those are `whole`."""
        self._copies = whole
        self._histories.clear()
        self._has_measured, self.factors = False, set()
        for gradient, copy in gradients:
            self._set(gradient, History(first=copy))

    def take(
        self,
        gradient: torch.Tensor,
        like_copy: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> History | None:
        """Its history so far. A new one begins. `like_copy` made its copy, if that is not whole."""
        with self.standing_aside():
            history = self._history_of(gradient)
            first = None if history is None else history.first
            if first is not None and not _is_same(
                first, like_copy(gradient) if like_copy else gradient
            ):
                history = History((Change("unseen"),), before=first)
            self._set(gradient, History())
        return history

    def _ranges(self, tensor: torch.Tensor) -> dict[tuple[int, int], History]:
        """Those that it overlaps."""
        if (memory := _memory_of(tensor)) is None:
            return {}
        storage, begin, end = memory
        known = self._histories.get(storage, {})
        if (begin, end) in known:
            return {(begin, end): known[begin, end]}
        return {key: each for key, each in known.items() if key[0] < end and begin < key[1]}

    def _history_of(self, tensor: torch.Tensor) -> History | None:
        found = self._ranges(tensor)
        if len(found) == 1 and (memory := _memory_of(tensor)) and memory[1:] in found:
            return found[memory[1:]]
        return _joined(list(found.values()))

    def _set(self, tensor: torch.Tensor, history: History | None) -> None:
        """A range that it covers only in part has been changed element by element."""
        if (memory := _memory_of(tensor)) is None:
            return
        storage, begin, end = memory
        known = self._histories.setdefault(storage, {})
        for (low, high), old in self._ranges(tensor).items():
            if begin <= low and high <= end:
                del known[low, high]
            elif old.first is not None:
                known[low, high] = History((*old.changes, Change("other")), old.first)
        if history is not None:
            known[begin, end] = history

    def call(self, operator: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        operands = floats_in((args, kwargs))
        if operator.is_view or os.getpid() != self._process or not any(map(self._ranges, operands)):
            return operator(*args, **kwargs)
        name = name_of(operator).removeprefix("_foreach_").rstrip("_")
        calls = [args]
        if name == _UNSCALE:
            calls = [(gradient, args[2]) for gradient in args[0]]  # type: ignore[attr-defined]
        elif name_of(operator).startswith("_foreach_"):
            calls = [
                [each[i] if isinstance(each, list | tuple) else each for each in args]
                for i in range(len(args[0]))  # type: ignore[arg-type]
            ]
        elif "c10d" in operator.namespace:  # the judge tells a sum over ranks from a mean
            name, calls = "clone", [(each,) for each in operands]
        histories = [self._after(name, call, kwargs) for call in calls]
        written = written_by(operator, args, kwargs)
        result = operator(*args, **kwargs)
        targets = written or floats_in(result)
        if "c10d" in operator.namespace:
            targets, histories = targets or operands, [_joined([*filter(None, histories)])]
        for number, target in enumerate(targets[: len(calls)] if name == _UNSCALE else targets):
            self._set(target, histories[min(number, len(histories) - 1)])
        return result

    def _after(self, name: str, args: Arguments, kwargs: Keywords) -> History | None:
        """The history of what one call gives."""
        operands = floats_in(args[1] if name == "copy" else args)
        known = [(each, found) for each in operands if (found := self._history_of(each))]
        gradients = [(each, found) for each, found in known if not found.is_norm]
        if not gradients:
            return _NORM if known else None
        if name.endswith(_REDUCTIONS) and name not in _LIMITS:
            self._has_measured = True
            return _NORM
        gradient, history = gradients[0]
        is_sum = name == "add" and len(gradients) == 2 and kwargs.get("alpha", 1) == 1
        if name in _MOVES or is_sum:
            return replace(_joined([found for _, found in gradients]) or history, first=None)

        others = [each for each in tree_leaves(args) if each is not gradient]
        change = self._change_by(name, others, len(known) > len(gradients))
        if len(gradients) > 1 or (name == "div" and args[0] is not gradient):
            change = Change("other")
        if change == Change(change.kind) and change.kind in ("constant", "cut"):
            return history
        before = history.before
        if change.kind != "constant" and all(each.kind == "constant" for each in history.changes):
            before = gradient.detach().to_dense().clone() if self._copies else None
        return History((*history.changes, change), before)

    def _change_by(self, name: str, others: Sequence[object], by_norm: bool) -> Change:
        if name in ("neg", "zero"):
            return Change("constant", -1 if name == "neg" else 0)
        if name in _LIMITS or (by_norm and name in ("mul", "div", "where")):
            return Change("clipping")
        if name not in ("mul", "div", _UNSCALE) or not others:
            return Change("other")
        if isinstance(others[0], torch.Tensor) and others[0].numel() != 1:
            return Change("other")
        number = float(local(others[0]))
        factor = number if name != "div" else 1 / number if number else math.inf
        self.factors.add(factor)
        return Change("cut" if self._has_measured and name != _UNSCALE else "constant", factor)


def _joined(histories: Sequence[History]) -> History | None:
    """Of a buffer that holds several gradients, or of a part of one."""
    if len(histories) == 1:
        return replace(histories[0], first=None)
    return max(
        (History(each.changes, is_norm=each.is_norm) for each in histories),
        key=lambda each: len(each.changes),
        default=None,
    )


def _is_same(first: torch.Tensor, gradient: torch.Tensor) -> bool:
    a, b = local(first), local(gradient).to_dense()
    return bool(a.shape != b.shape or torch.equal(a.nan_to_num(), b.nan_to_num()))
