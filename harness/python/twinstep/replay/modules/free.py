"""Runs a plain model on one of the subject's passes, with no module given the subject's inputs.

It shows the same points as a forced run. A result that is off there and right here has undone an
earlier difference.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...capture.modules.taps import boundary, total
from ...support import models
from .forced import ForcedRun, Frame, Point


class FreeRun(ForcedRun):
    def _call_twin(
        self,
        forward: Callable[..., object],
        module: torch.nn.Module,
        arguments: tuple[object, ...],
        frame: Frame,
    ) -> object:
        parent, twin, stand_ins = self._frames[-1], frame.call, {}
        for key, arrived in boundary(arguments, "in").items():
            point = Point(parent.call, "forward", f"input to {twin.path}", (twin, key))
            self._show(point, twin.values[key], arrived)
            point = Point(twin, "backward", "input's gradient", key)
            stand_ins[id(arrived)] = self._watched(arrived, point, twin.gradients.get(key, ()))
        self._frames.append(frame)
        *args, kwargs = models.replaced(arguments, stand_ins)
        output = forward(*args, **kwargs)
        self._frames.pop()

        stand_ins = {}
        for key, own in self._show_outputs(twin, boundary(output, "out")).items():
            point = Point(parent.call, "backward", f"gradient for {twin.path}", (twin, key))
            stand_ins[id(own)] = self._watched(own, point, twin.gradients.get(key, ()))
        self._watch_parameters(frame)
        return models.replaced(output, stand_ins)

    def _finish(self, frame: Frame, outputs: Mapping[str, torch.Tensor]) -> None:
        """For the model itself: backward runs once, from the subject's gradients."""
        self._watch_parameters(frame)
        for key, own in self._show_outputs(frame.call, outputs).items():
            self._feed(frame, own, frame.call.gradients.get(key, ()))
        leaves = [each for each in self._leaves.values() if each.requires_grad]
        if frame.sinks and leaves:
            sinks, given = zip(*frame.sinks, strict=True)
            with torch.autocast(sinks[0].device.type, enabled=False):
                torch.autograd.grad(sinks, leaves, given, allow_unused=True)

    def _watched(
        self, tensor: torch.Tensor, point: Point, pieces: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """A copy, whose gradient is that of this one use."""
        if not tensor.requires_grad:
            return tensor
        copy = tensor.clone()
        copy.register_hook(partial(self._show_gradient, point, pieces))
        return copy

    def _watch_parameters(self, frame: Frame) -> None:
        for leaf, point, pieces in self._parameters_of(frame):
            leaf.register_hook(partial(self._show_gradient, point, pieces))

    def _show_gradient(
        self, point: Point, pieces: Sequence[torch.Tensor], own: torch.Tensor | None
    ) -> None:
        if own is not None:
            with _disable_current_modes():
                own = own.to_dense()
                self._show(point, total(pieces, own.cpu()), own)
