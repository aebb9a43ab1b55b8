"""Sees each call of `backward`, and lets the modules' taps listen to it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import torch

from ..support.patching import Guard, wrap
from .backward import PassReader
from .modules.listener import Listener
from .passes import PassWatch
from .phases import Phase


class Roots(NamedTuple):
    """The first two arguments of `backward`."""

    outputs: torch.Tensor | Sequence[torch.Tensor]
    gradients: torch.Tensor | Sequence[torch.Tensor | None] | None

    def tensors(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        outputs = [self.outputs] if torch.is_tensor(self.outputs) else list(self.outputs)
        given = self.gradients
        given = [given] * len(outputs) if given is None or torch.is_tensor(given) else given
        return outputs, [
            torch.ones_like(output) if each is None else each
            for output, each in zip(outputs, given, strict=True)
        ]


class BackwardObserver(Protocol):
    phase: Phase

    @property
    def recording(self) -> bool: ...
    def on_inside(self, inside: bool) -> None: ...
    def before_backward(self, stack: ExitStack, roots: Roots) -> PassReader | None: ...
    def on_backward_begun(self) -> None: ...
    def after_backward(self, reader: PassReader | None, inputs: object) -> None: ...
    def on_backward_ended(self) -> None: ...


class BackwardWatch:
    def __init__(
        self,
        stack: ExitStack,
        guard: Guard,
        observer: BackwardObserver,
        passes: PassWatch,
        listener: Listener | None,
    ) -> None:
        self.under_way = 0  # a loss on cached outputs calls backward within its own
        self._guard, self._observer = guard, observer
        self._passes, self._listener = passes, listener
        wrap(stack, torch.autograd, "backward", self._backward)

    def _backward(
        self,
        original: Callable[..., None],
        tensors: torch.Tensor | Sequence[torch.Tensor],
        grad_tensors: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
        *rest: object,
        **keywords: Any,
    ) -> None:
        def run() -> None:
            original(tensors, grad_tensors, *rest, **keywords)

        observer = self._observer
        is_passed_over = observer.phase in (Phase.WRITING, Phase.UPDATE, Phase.ENDED)
        if torch.compiler.is_compiling() or is_passed_over:
            return run()
        roots = Roots(tensors, grad_tensors)
        with ExitStack() as stack:
            if observer.phase is Phase.BACKWARD:
                self._guard(self._listen_to_checkpoint, stack, roots)
                return run()
            self.under_way += 1
            stack.callback(self._leave)
            observer.on_inside(True)
            reader = self._guard(observer.before_backward, stack, roots)
            with ExitStack() as listening:
                self._guard(self._listen, listening, reader, roots)
                run()
            self._guard(observer.after_backward, reader, keywords.get("inputs"))
        return None

    def _leave(self) -> None:
        self.under_way -= 1
        self._observer.on_backward_ended()

    def _listen(self, stack: ExitStack, reader: PassReader | None, roots: Roots) -> None:
        # A graph without a pass may run passes of its own, as a loss on cached outputs does.
        if reader is not None and not reader.graph.reaches_parameters():
            return
        self._observer.on_backward_begun()
        passes = [] if reader is None else list(reader.graph.cotangents)
        if self._listener is not None and reader is not None and self._observer.recording:
            dtype = reader.graph.product_dtype
            stack.enter_context(self._listener.in_backward(passes, *roots.tensors(), dtype))
        # Checkpoints call modules again.
        stack.enter_context(self._passes.paused(listening=any(each.tapped for each in passes)))

    def _listen_to_checkpoint(self, stack: ExitStack, roots: Roots) -> None:
        """A reentrant one, which calls backward itself."""
        if self._listener is not None:
            self._listener.before_inner_backward(stack, *roots.tensors())
