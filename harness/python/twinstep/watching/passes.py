"""Keeps what it takes to run a step's passes again: their data, and no activation."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

from ..capture.layouts.parts import local
from ..capture.passes import runs_under_dynamo
from ..support import models
from ..support.patching import Guard, wrap

_MOST_BYTES = 1 << 25  # of a step's inputs, and of the gradients at its outputs
_MOST_PASSES = 1024


@dataclass(eq=False)
class KeptPass:
    module: torch.nn.Module
    args: tuple[object, ...]
    kwargs: dict[str, object]
    autocast: torch.dtype | None
    random_states: list[torch.Tensor]  # the host's, and the GPU's
    tokens: torch.Tensor | int
    cotangents: dict[str, torch.Tensor] = field(default_factory=dict)
    is_used: bool = False  # by a backward pass
    is_whole: bool = True  # all that it takes was kept


@dataclass
class Passes:
    """Since the last update."""

    kept: list[KeptPass] = field(default_factory=list)
    losses: list[torch.Tensor] = field(default_factory=list)
    bytes: int = 0


def _tokens_in(first: torch.Tensor, kwargs: Mapping[str, object]) -> torch.Tensor | int:
    if first.dim() != 2 or first.is_floating_point():
        return len(first) if first.dim() else 1
    mask = kwargs.get("attention_mask")
    is_mask = isinstance(mask, torch.Tensor) and mask.shape == first.shape
    return torch.count_nonzero(mask) if is_mask else int(first.numel())


class PassKeeper:
    """Wraps `Module.__call__`, but not within a pass, so torch.compile never meets it."""

    def __init__(
        self,
        stack: ExitStack,
        guard: Guard,
        is_ours: Callable[[], bool],
        on_first_backward: Callable[[], None],
    ) -> None:
        """`is_ours` says whether the passes that now run are Twinstep's replays."""
        self.passes = Passes()
        self._guard, self._is_ours, self._on_first_backward = guard, is_ours, on_first_backward
        self._depth, self._thread = 0, threading.get_ident()
        self._original = original = torch.nn.Module.__call__

        def call(module: torch.nn.Module, *args: object, **kwargs: object) -> object:
            if torch.compiler.is_compiling() or runs_under_dynamo():
                return original(module, *args, **kwargs)
            return self._call(module, args, kwargs)

        self._wrapper = torch.nn.Module.__call__ = call
        stack.callback(self._close)
        wrap(stack, torch.autograd, "backward", self._backward)

    def take(self) -> Passes:
        passes, self.passes = self.passes, Passes()
        passes.kept = [each for each in passes.kept if each.is_used]
        return passes

    def _close(self) -> None:
        if torch.nn.Module.__call__ is self._wrapper:
            torch.nn.Module.__call__ = self._original
        self._wrapper = self._original

    @contextmanager
    def inside(self) -> Iterator[bool]:
        """Yields whether this is one of the loop's own calls."""
        if threading.get_ident() != self._thread:
            yield False
            return
        is_installed = torch.nn.Module.__call__ is self._wrapper
        if is_installed:
            torch.nn.Module.__call__ = self._original
        self._depth += 1
        try:
            yield self._depth == 1 and not self._is_ours()
        finally:
            self._depth -= 1
            if is_installed and torch.nn.Module.__call__ is self._original:
                torch.nn.Module.__call__ = self._wrapper

    def _call(
        self, module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        with self.inside() as is_of_the_loop:
            is_wanted = is_of_the_loop and torch.is_grad_enabled()
            kept = self._guard(self._begin, module, args, kwargs) if is_wanted else None
            output = self._original(module, *args, **kwargs)
        if kept is not None:
            self._guard(self._end, kept, output)
        return output

    def _has_room(self, size: int) -> bool:
        fits = self.passes.bytes + size <= _MOST_BYTES
        self.passes.bytes += size * fits
        return fits

    def _begin(
        self, module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> KeptPass | None:
        tensors = [each for _, each in models.tensors_in((args, kwargs))]
        if not tensors or any(each.grad_fn is not None for each in tensors):  # it goes on from one
            return None
        ids = kwargs.get("input_ids")
        first = ids if isinstance(ids, torch.Tensor) else tensors[0]
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        kept = KeptPass(module, (), {}, autocast, [], _tokens_in(first, kwargs))
        kept.is_whole = self._has_room(sum(e.numel() * e.element_size() for e in tensors))
        if kept.is_whole:
            kept.args, kept.kwargs = models.copied((args, kwargs))
            on_gpu = [torch.cuda.get_rng_state()] if device == "cuda" else []
            kept.random_states = [torch.get_rng_state(), *on_gpu]
        return kept

    def _end(self, kept: KeptPass, output: object) -> None:
        outputs = {key: one for key, one in models.tensors_in(output) if one.grad_fn is not None}
        # The logits beside a model's own loss get their gradient from that.
        losses = {key: each for key, each in outputs.items() if each.dim() == 0}
        for key, each in (
            {"loss": outputs["loss"]} if "loss" in losses else losses or outputs
        ).items():
            each.register_hook(partial(self._guard, self._see_gradient, kept, key))

    def _see_gradient(self, kept: KeptPass, key: str, gradient: torch.Tensor | None) -> None:
        if gradient is None or self._is_ours():
            return
        if not kept.is_used and len(self.passes.kept) < _MOST_PASSES:
            self.passes.kept.append(kept)
        kept.is_used = True
        if kept.is_whole and self._has_room(gradient.numel() * gradient.element_size()):
            kept.cotangents[key] = kept.cotangents.get(key, 0) + gradient.detach()
        else:
            kept.cotangents, kept.is_whole = {}, False

    def _backward(
        self, original: Callable[..., None], tensors: object, *args: object, **kwargs: object
    ) -> None:
        if torch.compiler.is_compiling():
            return original(tensors, *args, **kwargs)
        with self.inside() as is_of_the_loop:  # checkpoints call modules again
            if is_of_the_loop:
                self._guard(self._see_loss, tensors)
            return original(tensors, *args, **kwargs)

    def _see_loss(self, roots: object) -> None:
        losses = self.passes.losses
        if not losses:
            self._on_first_backward()
        for _, each in models.tensors_in(roots):
            if each.numel() == 1:
                loss = local(each.detach()).float().sum()
                losses[:] = [loss + losses[0].to(loss.device) if losses else loss]
