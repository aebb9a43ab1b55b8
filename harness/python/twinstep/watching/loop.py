"""Follows a training loop, and takes a reading just before each update."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Protocol

import torch
from torch.optim import Optimizer

from ..capture import interception
from ..capture.accumulation import holds_gradient
from ..capture.optimizer_copies import parameters_of
from ..capture.optimizers import inner_optimizer, is_trained
from ..capture.updates import UpdateWatch
from ..support import models
from ..support.operators import Mode
from ..support.patching import Guard, wrap
from .elements import row_of
from .passes import Passes, PassKeeper
from .readings import Reading, Track

_MOST_TRACKS = 16


class LoopObserver(Protocol):
    def is_replaying(self) -> bool: ...
    def on_first_optimizer(self) -> None: ...
    def on_reading(self, track: Track, reading: Reading) -> None: ...
    def between_steps(self) -> None: ...


class Loop:
    def __init__(
        self, stack: ExitStack, guard: Guard, observer: LoopObserver, given: Sequence[Optimizer]
    ) -> None:
        """If no optimizer is `given`, it follows all that are made."""
        self.tracks: dict[torch.Tensor, Track] = {}  # by their first tensors
        self.passes = Passes()  # of the step whose update is under way
        self.keeper = PassKeeper(stack, guard, observer.is_replaying, self._before_first_backward)
        self._guard, self._observer = guard, observer
        self._made = [weakref.ref(each) for each in given]
        self._stepping: Track | None = None
        self._stepped: Track | None = None  # last, unless backward has run since
        self._clippings: deque[tuple[set[torch.Tensor], dict[str, float]]] = deque(maxlen=16)
        self._loss_scale = 1.0
        self._leftover: torch.Tensor | None = None  # of a gradient, when backward began
        UpdateWatch(stack, guard, self._before_update, self._after_update)
        interception.watch_clipping(stack, guard, self._before_clipping, Mode())
        interception.watch_loss_scaling(stack, guard, self._see_scale, self._see_skip)
        stack.callback(self.tracks.clear)
        if not given:
            wrap(stack, Optimizer, "__init__", self._make_optimizer)

    def optimizers(self) -> list[Optimizer]:
        return [each for each in (ref() for ref in self._made) if each is not None]

    def _make_optimizer(
        self, original: Callable[..., None], optimizer: Optimizer, *args: object, **kwargs: object
    ) -> None:
        original(optimizer, *args, **kwargs)
        if not self._observer.is_replaying() and optimizer not in self.optimizers():
            self._made = [*map(weakref.ref, self.optimizers()), weakref.ref(optimizer)]
            if not self.tracks:
                self._guard(self._observer.on_first_optimizer)

    def _before_first_backward(self) -> None:
        if (track := self._stepped) is not None:
            track.ends_step, self._stepped = True, None
            self._leftover = row_of(track.parameters[-1].grad)
        self._clippings.clear()

    def _before_clipping(self, parameters: Sequence[torch.Tensor]) -> dict[str, float]:
        self._clippings.append((set(parameters), {"max_norm": math.inf}))
        return self._clippings[-1][1]

    def _clipping_factor(self, track: Track) -> float:
        factor = 1.0
        for clipped, record in self._clippings:
            if "norm" in record and clipped.issuperset(track.parameters):
                factor *= min(1, record["max_norm"] / (record["norm"] + 1e-6))
        return factor if factor > 0 else 1

    def _see_scale(self, scale: float) -> None:
        self._loss_scale = scale

    def _see_skip(self, optimizer: Optimizer) -> None:
        self._before_update(inner_optimizer(optimizer), skipped=True)
        self._stepping = None

    def _track_of(self, optimizer: Optimizer) -> Track | None:
        trained = [each for each in parameters_of(optimizer) if is_trained(each)]
        if not trained or optimizer not in self.optimizers():
            return None
        track = self.tracks.get(trained[0])
        if track is not None and list(map(id, track.parameters)) == list(map(id, trained)):
            track.optimizer = optimizer
            return track
        if not (self.tracks or self.keeper.passes.losses or any(map(holds_gradient, trained))):
            return None  # as torch.distributed.checkpoint steps it, to make its state
        # An optimizer whose tensors have changed goes on under its number.
        earlier = (key for key, e in self.tracks.items() if e is track or e.optimizer is optimizer)
        track = self.tracks.pop(key) if (key := next(earlier, None)) is not None else None
        if len(self.tracks) == _MOST_TRACKS:
            return None
        new = Track(track.number if track else len(self.tracks), optimizer, self._names())
        new.step, self.tracks[trained[0]] = track.step if track else new.step, new
        return new

    def _names(self) -> dict[torch.Tensor, str]:
        called = dict.fromkeys(
            each.module for each in (*self.keeper.passes.kept, *self.passes.kept)
        )
        named = (one for each in called for one in models.unwrapped(each).named_parameters())
        return {each: models.plain_name(name) for name, each in named}

    def _before_update(
        self, optimizer: Optimizer, _closure: object = None, skipped: bool = False
    ) -> None:
        if self._stepping is not None or self._observer.is_replaying():  # a closure, called again
            return
        if (track := self._track_of(optimizer)) is None:
            return
        if self._stepped is None:
            self.passes = self.keeper.take()
        else:
            self._stepped.ends_step = False
        self._stepping = self._stepped = track
        # A fused optimizer is called whatever happened, and skips and unscales by itself.
        scale = getattr(optimizer, "grad_scale", None)
        with torch.no_grad():
            factors = (1 if scale is None else float(scale), self._clipping_factor(track))
            reading = track.before_update(*factors)
        reading.skipped = skipped or bool(getattr(optimizer, "found_inf", False))
        if self.passes.losses:
            reading.loss = float(self.passes.losses[0]) / self._loss_scale
        reading.tokens = float(sum(each.tokens for each in self.passes.kept))
        reading.stale = self._leftover is not None and bool(self._leftover.any())
        self._observer.on_reading(track, reading)

    def _after_update(self, optimizer: Optimizer) -> None:
        track = self._stepping
        if track is None or track.optimizer is not optimizer:
            return
        self._stepping = None
        self._stepped = track
        self.keeper.take()  # the passes of a closure that was called again
        with torch.no_grad():
            track.after_update()
        if track.ends_step:
            self._observer.between_steps()
