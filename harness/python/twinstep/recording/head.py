"""Records a script that another run will be compared with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ..capture.passes import Pass
from ..replay.arithmetic import NarrowProducts
from ..replay.base.draws import SideStream, keep_loop_draw, keep_pass_draws
from ..replay.base.first_states import FirstStates
from ..replay.base.samples import SampleKeeper
from ..support.draws import Draw, record_draws, watch_draws
from ..support.operators import hang_mode, take_mode_off
from .script_session import ScriptSession


class HeadSession(ScriptSession):
    """Beside the trace it keeps what base must copy: random states, samples and precision."""

    def __init__(self, *arguments: Any) -> None:
        self._side_stream = SideStream()
        super().__init__(*arguments)
        assert self.options.handover is not None
        self._handover = self.options.handover
        self._samples = SampleKeeper(self.hooks, self.guard, self._handover)
        self._first_states = FirstStates(self._handover)
        self._products = NarrowProducts()
        watch_draws(self.hooks, self._keep_draw)

    def on_inside(self, inside: bool) -> None:
        self._side_stream.follow(inside)
        super().on_inside(inside)

    def on_pass(self, module: torch.nn.Module) -> bool:
        if not self.optimizers():  # it may update by hand
            self._first_states.keep()
        return super().on_pass(module)

    def on_pass_ended(self, current: Pass) -> None:
        keep_pass_draws(current, self._handover, self.steps_seen)

    def on_inference_begun(self, current: Pass) -> None:
        if self.recording:
            current.draws = record_draws(current.watching)

    def on_inference_ended(self, current: Pass) -> None:
        super().on_inference_ended(current)
        keep_pass_draws(current, self._handover, self.steps_seen)

    def _keep_draw(self, draw: Draw) -> None:
        if not self._passes.inside:
            self.guard(keep_loop_draw, draw, self._handover)

    def on_optimizer(self) -> None:
        self.guard(self._first_states.keep)
        self._samples.attach()

    def on_call(self, module: torch.nn.Module) -> None:
        super().on_call(module)
        self._samples.attach()
        self._samples.after_pass = True

    def before_update(self, optimizer: Optimizer, closure: Sequence[object] = ()) -> None:
        super().before_update(optimizer, closure)
        self._samples.after_pass = False
        own = [each for each in self.step.updates.values() if each.optimizer is optimizer]
        if any(each.settings["name"] == "other" or each.settings.get("guessed") for each in own):
            self._products = NarrowProducts()
            hang_mode(self._products)

    def after_update(self, optimizer: Optimizer) -> None:
        take_mode_off(self._products)
        if self._products.seen:
            updates = self.step.updates.items()
            self.step.narrow_updates |= {key for key, one in updates if one.optimizer is optimizer}
            self._products.seen = False
        super().after_update(optimizer)
