"""Follows an update that no torch.optim.Optimizer makes, and repeats its operators in fp64."""

import os
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from ..support.operators import Arguments, Keywords, Mode, floats_in, is_float, written_by


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


class UpdateByHand(Mode):
    """It stands in for an optimizer. Each storage that follows from the weights or the gradient has
    a shadow in fp64, on which each operator runs a second time."""

    def __init__(self, before_first_write: Callable[[], None]) -> None:
        super().__init__()
        self._before_first_write = before_first_write
        self._unwritten: set[torch.UntypedStorage] = set()  # of the weights, until one is written
        self.weights: dict[torch.Tensor, torch.Tensor] = {}  # after the last backward
        self._shadows: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()
        self._process = os.getpid()

    def begin(self, leaves: Iterable[torch.Tensor]) -> None:
        self.weights = {each: each.detach().clone() for each in leaves if _is_plain(each)}
        self._unwritten = {each.untyped_storage() for each in self.weights}
        self._shadows.clear()
        for tensor in filter(_is_plain, floats_in([(each, each.grad) for each in self.weights])):
            self._shadow(tensor)

    def moved(self) -> list[torch.Tensor]:
        with self.standing_aside():
            return [each for each, before in self.weights.items() if not each.equal(before)]

    def forget_others(self, trained: Iterable[torch.Tensor]) -> None:
        """Inputs may need a gradient too, but are no parameters, and do not move."""
        kept = {each for each in trained if isinstance(each, torch.nn.Parameter)}
        kept.update(self.moved())
        self.weights = {each: before for each, before in self.weights.items() if each in kept}

    def true_change(self, weights: torch.Tensor) -> torch.Tensor:
        return self._shadow(weights) - self.weights[weights]

    def _shadow(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage not in self._shadows:
            flat = tensor.detach().new_empty(0).set_(storage)
            self._shadows[storage] = flat.to(torch.float64, copy=True)
        return self._shadows[storage].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )

    def _widened(self, value: object) -> object:
        if is_float(value):
            return self._shadow(value) if _is_plain(value) else value.double()
        return torch.float64 if getattr(value, "is_floating_point", None) is True else value

    def call(self, operator: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        operands = filter(_is_plain, floats_in((args, kwargs)))
        follows = any(each.untyped_storage() in self._shadows for each in operands)
        if operator.is_view or not follows or os.getpid() != self._process:
            return operator(*args, **kwargs)
        # What is drawn or received from other ranks is an input.
        is_input = (
            torch.Tag.nondeterministic_seeded in operator.tags or operator.namespace != "aten"
        )
        written = written_by(operator, args, kwargs)
        if any(each.untyped_storage() in self._unwritten for each in filter(_is_plain, written)):
            self._unwritten = set()
            self._before_first_write()
        try:
            wide = (
                None
                if is_input
                else operator(*tree_map(self._widened, args), **tree_map(self._widened, kwargs))
            )
        except RuntimeError:  # it has no fp64, or the script's own call will raise too
            is_input = True
        result = operator(*args, **kwargs)
        if is_input:
            for tensor in filter(_is_plain, written or floats_in(result)):
                self._shadow(tensor).copy_(tensor)
        elif not written:
            for tensor, shadow in zip(floats_in(result), floats_in(wide), strict=False):
                if _is_plain(tensor):
                    self._shadow(tensor).copy_(shadow)
        return result
