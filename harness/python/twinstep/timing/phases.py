"""Divides a step into data, forward, backward, communication and update."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..support import models
from ..support.patching import wrap
from ..support.ranks import world_size
from .timeline import Timeline

_COLLECTIVES = (
    *("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_to_all"),
    *("all_to_all_single", "barrier", "broadcast", "gather", "recv", "reduce", "reduce_scatter"),
    *("reduce_scatter_tensor", "scatter", "send", "all_gather_single", "reduce_scatter_single"),
)
# Backward comes first only if no call of a module was seen, as within a compiled function.
_BEFORE = {"forward": "data", "backward": "forward", "update": "update"}


class Phases:
    """A stretch of the loop's own code belongs to what it leads up to. So `data` is all that comes
    before a forward pass, the loss is part of `forward`, and clipping is part of `update`.
    `communication` is the time spent waiting for other ranks, and not what overlaps with work."""

    def __init__(self) -> None:
        self._timeline = Timeline()
        self._phase: str | None = None  # None between two, when the next one will tell
        self._is_aside = False
        stack = ExitStack()
        wrap(stack, torch.autograd, "backward", self._backward)
        wrap(stack, torch.optim.Optimizer, "zero_grad", partial(self._aside, "update"))
        wrap(stack, _BaseDataLoaderIter, "__next__", partial(self._aside, "data"))
        if dist.is_available():
            wait = partial(self._aside, "communication")
            for name in _COLLECTIVES:
                wrap(stack, dist, name, wait, imported_too=True)
            wrap(stack, dist.Work, "wait", wait)

    def restart(self) -> None:
        """As an update begins."""
        self._timeline.restart()
        self._phase = "update"

    def begin(self, phase: str) -> None:
        if self._phase == "backward":  # which computes a part of forward again
            return
        self._timeline.mark(self._phase or "")
        self._timeline.name_open_stretches(_BEFORE[phase])
        self._phase = phase

    def end_update(self) -> None:
        if self._phase == "update":  # else it is one of those that backward's hooks take
            self._end()

    def _end(self) -> None:
        self._timeline.mark(self._phase or "")
        self._phase = None

    def seconds(self) -> dict[str, float]:
        return self._timeline.seconds()

    def _backward(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or self._phase == "backward":
            return original(*args, **kwargs)
        self.begin("backward")
        with ExitStack() as stack:
            if world_size() > 1:
                for _, root in models.tensors_in(args[:1]):
                    stack.enter_context(root.register_hook(self._await_last_node))
            try:
                return original(*args, **kwargs)
            finally:
                self._end()

    def _await_last_node(self, _: torch.Tensor) -> None:
        """DDP and FSDP wait for their last buckets in callbacks, which come after this one."""

        def after_last_node() -> None:
            self._timeline.mark("backward")
            self._phase = "communication"

        torch.autograd.Variable._execution_engine.queue_callback(after_last_node)

    def _aside(
        self, phase: str, original: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        if torch.compiler.is_compiling() or self._is_aside or not self._is_in_loop():
            return original(*args, **kwargs)
        self._timeline.mark(self._phase or "")
        self._is_aside = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_aside = False
            self._timeline.mark(phase)

    def _is_in_loop(self) -> bool:
        """A GPU's backward has a thread of its own. Other threads do not hold the loop up."""
        is_main = threading.current_thread() is threading.main_thread()
        return is_main or torch._C._current_autograd_node() is not None
