"""Records a script that another run will be compared with."""

from contextlib import ExitStack
from typing import Any

from ..capture.script_session import ScriptSession
from ..replay.arithmetic import NarrowProducts
from ..replay.base.first_states import FirstStates
from ..replay.base.samples import SampleKeeper


class HeadSession(ScriptSession):
    """Beside the trace it keeps what base must copy: random states, samples and precision."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self.options.handover is not None
        self._samples = SampleKeeper(self.hooks, self.guard, self.options.handover)
        self._first_states = FirstStates(self.options.handover)
        self._in_update = self.hooks.enter_context(ExitStack())
        self._products = NarrowProducts()

    def on_optimizer(self) -> None:
        self.guard(self._first_states.keep)
        self._samples.attach()

    def on_call(self, module: Any) -> None:
        super().on_call(module)
        self._samples.attach()
        self._samples.after_pass = True

    def _before_update(self, optimizer: Any) -> None:
        super()._before_update(optimizer)
        self._samples.after_pass = False
        own = [each for each in self.step.updates.values() if each.optimizer is optimizer]
        if any(each.settings["name"] == "other" or each.settings.get("guessed") for each in own):
            self._products = self._in_update.enter_context(NarrowProducts())

    def _after_update(self, optimizer: Any) -> None:
        self._in_update.close()
        if self._products.seen:
            updates = self.step.updates.items()
            self.step.narrow_updates |= {key for key, one in updates if one.optimizer is optimizer}
            self._products.seen = False
        super()._after_update(optimizer)
