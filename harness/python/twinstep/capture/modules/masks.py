"""Tells whether a checkpoint would repeat its dropout masks, while dropout is turned off.

No number is drawn then, so the generator is moved on before backward, as dropout would have moved
it. A checkpoint that restores it meets each dropout in a state that the first pass had.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..dropout import DropoutSwitch


class MaskWatch:
    def __init__(self, switch: DropoutSwitch | None) -> None:
        self._switch = switch
        self._states: set[int] = set()
        self._device = torch.device("cpu")

    def forget(self) -> None:
        self._states = set()

    def see_call(self, module: Any) -> None:
        if self._switch is not None and module.training and module in self._switch.silenced:
            self._switch.on_dropout()

    def watch_forward(self, stack: ExitStack, model: Any) -> None:
        self._device = next(model.parameters()).device
        self._listen(stack, lambda: self._states.add(self._state()))
        self.see_call(model)

    def watch_backward(self, stack: ExitStack, on_loss: Callable[[], None]) -> None:
        if not self._states:
            return
        stack.enter_context(
            torch.random.fork_rng(devices=[self._device] * (self._device.type == "cuda"))
        )
        torch.rand(1, device=self._device)
        self._listen(stack, lambda: None if self._state() in self._states else on_loss())

    def _listen(self, stack: ExitStack, on_dropout: Callable[[], None]) -> None:
        if self._switch is not None:
            stack.callback(setattr, self._switch, "on_dropout", self._switch.on_dropout)
            self._switch.on_dropout = on_dropout

    def _state(self) -> int:
        on_gpu = self._device.type == "cuda"
        state = torch.cuda.get_rng_state(self._device) if on_gpu else torch.get_rng_state()
        return hash(bytes(state.tolist()))
