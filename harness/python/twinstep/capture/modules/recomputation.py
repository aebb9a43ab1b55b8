"""Holds what a checkpoint computes again for backward against the first pass."""

from collections.abc import Mapping, Sequence

import torch

from ...support.formats import roundoff
from ...trace.measures import Measure
from .gradient_taps import GradientTaps
from .taps import Call, Taps

# Without a graph PyTorch may take other kernels. A module is allowed this many of their roundings.
_ROUNDINGS = 4


class Recomputation:
    """For one backward pass."""

    def __init__(
        self, calls: Mapping[torch.nn.Module, Sequence[tuple[Taps, Call]]], working: torch.dtype
    ) -> None:
        """`calls` are the first passes', by module."""
        self.measures: list[Measure] = []
        self.gradients: dict[Taps, GradientTaps] = {}  # of what had no graph at first
        self.modules: set[torch.nn.Module] = set()  # that have run again
        self._calls, self._working = calls, working
        self._stack: list[tuple[Taps, Call] | None] = []
        self._done: set[Call] = set()
        self._differs = False  # all that follows would too

    def enter(
        self, module: torch.nn.Module, inputs: dict[str, torch.Tensor]
    ) -> tuple[Taps, Call] | None:
        self.modules.add(module)
        parent = self._stack[-1] if self._stack else None
        candidates = self._calls.get(module, ())
        if parent is not None:
            fresh = (each for each in candidates if each[1] not in self._done)
            found = next((each for each in fresh if each[1] in parent[1].children), None)
            if found is not None:
                self._compare(found, inputs, parent[1].path, f"input to {found[1].path}")
        else:
            alike = [each for each in candidates if inputs and _has_values(*each, inputs)]
            found = min(reversed(alike), key=lambda each: each[1] in self._done, default=None)
            self._done -= set(found[1].walk()) if found else set()
            self._differs = False
        self._stack.append(found)
        if found is not None:
            self._done.add(found[1])
        return found

    def leave(self, outputs: dict[str, torch.Tensor]) -> None:
        if (found := self._stack.pop()) is not None:
            self._compare(found, outputs, found[1].path, "output")

    def _compare(
        self, first: tuple[Taps, Call], tensors: dict[str, torch.Tensor], path: str, quantity: str
    ) -> None:
        taps, call = first
        for key, tensor in _as_kept(taps, tensors).items():
            earlier = call.values.get(key)
            if (
                self._differs
                or earlier is None
                or earlier.shape != tensor.shape
                or not tensor.is_floating_point()
            ):
                continue
            unit = max(roundoff(self._working), roundoff(tensor.dtype))
            measure = Measure(path, "forward", quantity, "first_pass", roundoff=unit)
            if not _is_same(earlier, tensor):
                self._differs = True
                measure.set_distances(tensor.detach(), earlier, (), taps.tokens)
                measure.noise = _ROUNDINGS * unit * measure.size
            self.measures.append(measure)


def _is_same(earlier: torch.Tensor, tensor: torch.Tensor) -> bool:
    return bool(torch.equal(earlier, tensor.detach().to("cpu", earlier.dtype)))


def _as_kept(taps: Taps, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    parts = {key: taps.cut(each) if taps.cut else each for key, each in tensors.items()}
    return {key: each for key, each in parts.items() if each is not None}


def _has_values(taps: Taps, call: Call, tensors: Mapping[str, torch.Tensor]) -> bool:
    return all(
        key in call.values and _is_same(call.values[key], each)
        for key, each in _as_kept(taps, tensors).items()
    )
