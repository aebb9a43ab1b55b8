"""Follows a script that was not written for us, and reports to the program that started it."""

import atexit
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..capture.options import CannotRecord, Options
from ..capture.phases import Phase
from ..support import models
from ..support.patching import wrap
from ..support.ranks import from_every_rank, is_first_on_its_machine, own_rank, spans_machines
from .questions import answer_questions
from .tracing import TracingSession

Report = Callable[[str, str], None]


class ScriptSession(TracingSession):
    """Takes every optimizer that is made, and the modules that hold their parameters."""

    def __init__(
        self, options: Options, scratch: Path, report: Report, halt: Callable[[], None]
    ) -> None:
        self._made: list[weakref.ref[torch.optim.Optimizer]] = []
        self._scratch, self._report, self._halt = scratch, report, halt
        self._claimed, self._leaders = False, [0]
        super().__init__(options)
        if spans_machines():
            report("machines", "")
        wrap(self.hooks, torch.optim.Optimizer, "__init__", self._make_optimizer)
        wrap(self.hooks, torch.optim.Optimizer, "__setstate__", self._make_optimizer)
        atexit.register(self.end)
        self.hooks.callback(atexit.unregister, self.end)

    def _make_optimizer(
        self,
        original: Callable[..., None],
        optimizer: torch.optim.Optimizer,
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        original(optimizer, *arguments, **keywords)
        if optimizer not in self.optimizers() and self.phase is not Phase.WRITING:
            self._made.append(weakref.ref(optimizer))
            self.on_optimizer()

    def on_optimizer(self) -> None:
        """The script has made one."""

    def on_call(self, module: torch.nn.Module) -> None:
        self._report("alive", "")
        super().on_call(module)

    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return [each for each in (ref() for ref in self._made) if each is not None]

    def holds(self, module: torch.nn.Module) -> bool:
        return any(each.requires_grad for each in module.parameters())

    def choose_model(
        self, called: Sequence[torch.nn.Module], trained: Sequence[torch.Tensor]
    ) -> torch.nn.Module:
        return models.find_model(called, trained)

    def on_event(self, event: str, text: str = "") -> None:
        super().on_event(event, text)
        self._report("alive", "")
        if event == "update" and own_rank() == 0 and not self._claim():
            return self.stop()
        leads = own_rank() in self._leaders if self.output else is_first_on_its_machine()
        if leads or event in ("error", "unsampled", "not_by_token"):
            self._report(event, text)
        if event in ("done", "error", "unsampled"):
            self._halt()
        return None

    def find_leaders(self) -> list[int]:
        """Each machine's `check` has a scratch folder of its own."""
        folders = from_every_rank(self._scratch)
        self._leaders = sorted({folders.index(each) for each in folders})
        if len(self._leaders) > 1 and self.options.against:
            raise CannotRecord("--base and --resume need all ranks on one machine")
        return self._leaders

    def on_written(self) -> bool:
        has_failed = False
        if self.options.judged_meanwhile and self.writer is not None:
            has_failed = answer_questions(self._scratch, self._report, self.writer.store_run)
        if self.options.material is not None and (has_failed or self.options.against):
            self.save_material(self.options.material / str(self.steps_seen))
        if self.options.judged_meanwhile and self.writer is not None:
            self.writer.forget_step()
        # No machine may end its ranks while another's judge still asks them.
        every = from_every_rank(has_failed) if len(self._leaders) > 1 else [has_failed]
        if any(every) and self.writer is not None and not has_failed:
            raise CannotRecord(f"the check on the machine of rank {every.index(True)} has failed")
        return any(every) or super().on_written()

    def _claim(self) -> bool:
        """Of processes that train independently, the first to take a step is recorded."""
        if not self._claimed:
            try:
                (self._scratch / "claim").touch(exist_ok=False)
            except FileExistsError:
                return False
        self._claimed = True
        return True
