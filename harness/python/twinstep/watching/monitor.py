"""Tells the judge each step's reading, and gathers what that asks for."""

import atexit
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import torch
from torch.optim import Optimizer

from ..capture.options import CannotRecord, Options
from ..case.material import save_material
from ..replay.pristine import release_workers
from ..support.causes import cause_of
from ..support.heap import trim_heap
from ..support.ranks import from_rank, own_rank
from .judge import Judge, JudgeIsGone, Orders
from .judged_step import JudgedStep
from .judging import Judging
from .loop import Loop
from .ranks import Ranks
from .readings import Reading, Track, merged
from .repetition import repeat, use_of
from .update_trace import write_last_update

T = TypeVar("T")


def _say(text: str) -> None:
    print(f"twinstep: {text}", file=sys.stderr, flush=True)


class Monitor:
    """Any error of its own ends the watching, and the training goes on."""

    def __init__(
        self,
        request: Mapping[str, object],
        options: Options,
        model: torch.nn.Module | None = None,
        optimizers: Sequence[Optimizer] = (),
    ) -> None:
        """`request` is for the judge, and `options` for the judged steps."""
        self.error = ""
        self._request, self._process = request, os.getpid()
        self._judge: Judge | None = None  # on the first rank
        self._scratch: Path | None = None  # the judge's
        self._ranks: Ranks | None = None
        self._is_active, self._hooks = True, ExitStack()
        self._loop = Loop(self._hooks, self._guard, self, optimizers)
        self.judging = Judging(options, model, self._loop.optimizers, self)
        atexit.register(self.close)
        self._hooks.callback(atexit.unregister, self.close)
        if optimizers:
            self._guard(self.on_first_optimizer)

    def _guard(self, function: Callable[..., T], *arguments: object) -> T | None:
        if not self._is_active:
            return None
        try:
            with self.judging.standing_aside():
                return function(*arguments)
        except Exception as error:
            self.error = str(error) if isinstance(error, JudgeIsGone) else cause_of(error)
            _say(f"the watching has ended, and the training goes on: {self.error}")
            self._stop()
            return None

    def _stop(self) -> None:
        self._is_active, self._ranks = False, None
        self.judging.stop()
        self._hooks.close()
        judge, self._judge = self._judge, None
        if judge is not None:
            judge.close(self.error)

    def close(self) -> None:
        """The run has ended. Its last update is still told, unless that takes other ranks."""
        if os.getpid() != self._process:  # a child that the script has forked
            return
        if self._ranks is not None and self._ranks.size == 1:
            self.judging.end()
            for track in list(self._loop.tracks.values()):
                self._guard(self._tell, track, track.at_the_end())
        self._stop()

    def is_replaying(self) -> bool:
        return self.judging.is_replaying

    def on_first_optimizer(self) -> None:
        """The first step is judged, and so that of a resumed run."""
        self._process = os.getpid()  # a rank may have been forked
        self.judging.begin_if_due(after_update=False)

    def between_steps(self) -> None:
        self.judging.begin_if_due(after_update=True)

    def on_reading(self, track: Track, reading: Reading) -> None:
        if self._ranks is None:
            self._ranks = Ranks()
            if self._ranks.rank == 0:
                self._judge = Judge()
                self._scratch = Path(self._judge.ask(self._request)["scratch"])
        self._obey(self._tell(track, reading))

    def trace_folder(self) -> Path:
        if self._ranks is None:
            raise CannotRecord("no optimizer was seen to step")
        return (self._scratch or Path(os.devnull)) / "step"  # only the first rank writes

    def _ask(self, kind: str, **fields: object) -> Orders:
        return {} if self._judge is None else self._judge.ask({"kind": kind, **fields})

    def _tell(self, track: Track, reading: Reading) -> Orders:
        ranks, orders = self._ranks, Orders()
        assert ranks is not None
        while self.judging.notices:
            self._ask("notice", text=self.judging.notices.pop(0))
        every = ranks.to_first((vars(reading), self.judging.is_possible))
        readings = [Reading(**each) for each, _ in every]
        if self._scratch is not None:
            orders = self._ask("step", **merged(readings))
            if orders.get("update") and write_last_update(track, self._scratch / "update"):
                orders |= self._ask("update", trace=str(self._scratch / "update"))
            if "material" in orders:
                save_material(Path(orders.pop("material")))
                orders |= self._ask("material")
        is_finite = all(math.isfinite(each.gradient + (each.loss or 0)) for each in readings)
        orders, is_finite, may_judge = ranks.from_first(
            (orders, is_finite, all(each for _, each in every))
        )
        if self.judging.is_possible and not may_judge:
            self.judging.stop()
        if orders.get("repeat") and track.current is not None:
            orders = ranks.from_first(orders | self._repeat(track, ranks, is_finite))
        return orders

    def _repeat(self, track: Track, ranks: Ranks, is_finite: bool) -> Orders:
        kept = self._loop.passes.kept
        with self._loop.keeper.inside(), self.judging.replaying():
            found = repeat(kept, track, ranks, is_finite)
        trim_heap()
        orders = self._ask("repetition", **vars(found))
        if "material" in orders:
            use = use_of(kept[found.micro_batch])
            save_material(Path(orders.pop("material")), [(use.module, "", use)])
            orders |= self._ask("material")
        return orders

    def on_recorded(self, step: JudgedStep) -> None:
        orders = self._guard(self._have_judged, step) or {}
        if self._is_active:
            self._obey(from_rank(0, orders))

    def _have_judged(self, step: JudgedStep) -> Orders:
        if self._judge is None or step.writer is None:
            return {}
        message = {"kind": "judged", "trace": str(step.options.folder), "seconds": step.seconds}
        orders = self._judge.ask(message, step.writer.store_run)
        if "material" in orders:
            step.save_material(Path(orders.pop("material")))
            orders |= self._ask("material")
        return orders

    def _obey(self, orders: Orders) -> None:
        self.judging.is_due = orders.get("judge", self.judging.is_due)
        if orders.get("rest"):
            release_workers()
            trim_heap()
        if "say" in orders and own_rank() == 0:
            _say(orders["say"])
        if orders.get("stop"):
            self._stop()
            raise SystemExit(1)
