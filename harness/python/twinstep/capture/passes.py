"""Sees each outermost call of a module, and marks its outputs in the autograd graph."""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

import torch

from ..support import models
from ..support.call_sites import call_site
from ..support.documents import with_dense_mask
from ..support.draws import Draws, record_draws
from ..support.patching import Guard
from .modules.choices import Choice
from .nodes import Edge, edge_of

_MARK = "twinstep"


@dataclass(eq=False)
class Pass:
    """One forward pass. Only its graph refers to it, so one that has no backward is soon freed."""

    module: torch.nn.Module
    args: tuple[object, ...]
    kwargs: dict[str, object]
    has_gradient: bool = True
    sampled: bool = False
    repeated: bool = False  # eagerly, since it is compiled and is the one that is sampled
    #: as they were before it, and so are the frozen parameters that it has changed
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    frozen_before: dict[str, torch.Tensor] = field(default_factory=dict)  # all, until it ends
    modes: list[bool] = field(default_factory=list)  # `training`, of each submodule
    autocast: torch.dtype | None = None
    compiled: bool = False
    site: str = ""
    first_node: int = field(default_factory=torch._C._autograd._get_sequence_nr)
    frozen: list[torch.Tensor] = field(default_factory=list)  # its parameters that were
    draws: Draws = field(default_factory=Draws)
    watching: ExitStack = field(default_factory=ExitStack)  # the draws, until it ends
    variables: dict[str, object] = field(default_factory=dict)  # that the user's loss names
    inputs: list[Edge] = field(default_factory=list)  # of arguments that need a gradient
    #: copies, which no kernel overwrites; a sampled pass has the tensors themselves
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)  # that topk made
    tapped: Any = None  # the listener's

    @property
    def named(self) -> dict[str, object]:
        return models.named_arguments(self.module, self.args, self.kwargs)


def marks_of(edge: Edge) -> list[tuple[Pass, str]]:
    """The passes that gave this tensor as an output, each with its key."""
    marks: list[tuple[Pass, str]] = edge[0].metadata.get((_MARK, edge[1]), [])
    return marks


def through_copies(edge: Edge) -> Edge:
    """accelerate hands out a copy in fp32, and ZeRO-3 an alias, while the model's own loss uses
    the original."""
    while edge[0].name().startswith(("ToCopyBackward", "PreBackwardFunction")):
        edge = edge[0].next_functions[edge[1]]
    return edge


def autocast_for(module: torch.nn.Module) -> torch.dtype | None:
    """Its dtype, if it is on."""
    device = next(module.parameters()).device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def begin_pass(
    module: torch.nn.Module,
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    sampled: bool = False,
) -> Pass:
    plain = models.uncompiled(module)
    current = Pass(
        plain,
        models.copied(args),
        models.copied(
            with_dense_mask(kwargs) if models.is_from_transformers(plain) else {**kwargs}
        ),
        sampled=sampled,
        buffers=models.copied(dict(plain.named_buffers(remove_duplicate=False))),
        modes=[each.training for each in plain.modules()],
        autocast=autocast_for(plain),
        compiled=plain is not module,
        site=call_site(),
        frozen=[each for each in plain.parameters() if not each.requires_grad],
        inputs=[
            edge_of(each) for _, each in models.tensors_in((args, kwargs)) if each.requires_grad
        ],
    )
    for name, each in () if sampled else models.frozen_state(plain).items():
        current.frozen_before[name] = each.detach().to("cpu", copy=True)
    current.draws = record_draws(current.watching, with_values=not sampled)
    return current


def end_pass(current: Pass, output: object) -> None:
    current.watching.close()
    while current.frozen_before:
        name, before = current.frozen_before.popitem()
        after = current.module.get_parameter(name).detach().cpu()
        if before.shape == after.shape and not before.equal(after.to(before.dtype)):
            current.buffers[name] = before
    for key, tensor in models.outputs_of(current.module, output).items():
        is_old = tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() < current.first_node
        if not tensor.is_floating_point() or (is_old and key.startswith("self.")):
            continue
        is_large = current.sampled and tensor.dim() > 2
        current.outputs[key] = tensor.detach() if is_large else tensor.detach().clone()
        if tensor.grad_fn is not None and edge_of(tensor) not in current.inputs:
            current.compiled |= "Compiled" in tensor.grad_fn.name()
            edges = {edge_of(tensor), through_copies(edge_of(tensor))} - {*current.inputs}
            for node, number in edges:
                if not hasattr(node, "variable"):  # a parameter's node outlives the pass
                    node.metadata.setdefault((_MARK, number), []).append((current, key))


def runs_under_dynamo() -> bool:
    callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)
    return callback() not in (None, False)


class Inside(Protocol):
    """Listens to the modules within a pass."""

    module_call: Callable[..., object]

    def begin(self, current: Pass) -> None: ...
    def end(self, current: Pass, output: object) -> None: ...


class PassObserver:
    @property
    def samples(self) -> bool:
        return False

    def on_call(self, module: torch.nn.Module) -> None:
        """An outermost module is about to be called, with or without gradients."""

    def wants(self, module: torch.nn.Module) -> bool:
        """False for one that is no model, or only holds one."""
        raise NotImplementedError

    def on_other_output(self, output: object) -> None:
        """Of a module that it did not want."""

    def on_pass(self, module: torch.nn.Module) -> bool:
        """A pass with gradients begins. Says whether to record it."""
        raise NotImplementedError

    def on_pass_begun(self, current: Pass) -> None:
        """Of one that is recorded, like the next."""

    def on_pass_ended(self, current: Pass) -> None:
        pass

    def on_inference_begun(self, current: Pass) -> None:
        """Of a pass without gradients, like the next."""

    def on_inference_ended(self, current: Pass) -> None:
        pass

    def on_inside(self, inside: bool) -> None:
        """Whether a pass is now under way, forward or backward."""


class PassWatch:
    """Wraps `Module.__call__`, but not within a pass, so torch.compile never meets this wrapper."""

    def __init__(
        self, stack: ExitStack, guard: Guard, observer: PassObserver, inside: Inside | None = None
    ) -> None:
        self.without_gradient: deque[Pass] = deque(maxlen=4)  # as a reference model's are
        self._guard, self._observer, self._inside = guard, observer, inside
        self._original = original = torch.nn.Module.__call__
        self._pauses = self._shells_inferring = 0
        self._closed = False

        def call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> object:
            is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
            if is_traced or self._pauses or runs_under_dynamo():
                return original(module, *args, **kwargs)
            return self._call(module, args, kwargs)

        self._wrapper = torch.nn.Module.__call__ = call
        stack.callback(self._close)

    @property
    def inside(self) -> bool:
        """Whether a pass is under way, forward or backward."""
        return self._pauses > 0

    @contextmanager
    def paused(self, listening: bool = False) -> Iterator[None]:
        self._pause(1, listening)
        try:
            yield
        finally:
            self._pause(-1)

    def _pause(self, change: int, listening: bool = False) -> None:
        self._pauses += change
        within = self._inside.module_call if self._inside and listening else self._original
        if not self._closed:
            torch.nn.Module.__call__ = within if self._pauses else self._wrapper
            self._observer.on_inside(self.inside)

    def _close(self) -> None:
        self._closed = True
        torch.nn.Module.__call__ = self._original

    def _call(
        self, module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        self._guard(self._observer.on_call, module)
        if not torch.is_grad_enabled() and models.shell_content(module) is not None:
            return self._infer_through(module, args, kwargs)
        # Elsewhere, a forward that was called with gradients may have turned them off for a part.
        is_sure = torch.is_grad_enabled() or self._shells_inferring > 0
        if is_sure and self._guard(self._follow_direct_forward, module):
            return torch.nn.Module.__call__(module, *args, **kwargs)
        if torch.is_grad_enabled() and not self._guard(self._observer.wants, module):
            result = self._original(module, *args, **kwargs)
            self._guard(self._observer.on_other_output, result)
            return result
        current = self._guard(self._begin, module, args, kwargs)
        output = None
        with self.paused(listening=current is not None and current.tapped is not None):
            try:
                output = self._original(module, *args, **kwargs)
            finally:
                if current is not None:
                    self._guard(self._end, current, output)
                    current.watching.close()
        return output

    def _begin(
        self, module: torch.nn.Module, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> Pass | None:
        if not torch.is_grad_enabled():
            inference = Pass(models.unwrapped(module), args, dict(kwargs), False, site=call_site())
            self._observer.on_inference_begun(inference)
            return inference
        if not self._observer.on_pass(module):
            return None
        current = begin_pass(module, args, kwargs, self._observer.samples)
        self._observer.on_pass_begun(current)
        if self._inside is not None:
            self._inside.begin(current)
        return current

    def _end(self, current: Pass, output: object) -> None:
        if not current.has_gradient:
            current.watching.close()
            current.outputs = dict(models.tensors_in(output))
            self.without_gradient.append(current)
            return self._observer.on_inference_ended(current)
        if self._inside is not None:
            self._inside.end(current, output)
        end_pass(current, output)
        return self._observer.on_pass_ended(current)

    def _infer_through(
        self, shell: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """The pass is that of the model inside, as it is with gradients."""
        self._shells_inferring += 1
        try:
            return self._original(shell, *args, **kwargs)
        finally:
            self._shells_inferring -= 1

    def _follow_direct_forward(self, child: torch.nn.Module) -> bool:
        """`model.forward(...)` meets no hook, so it is found on the stack when it calls a child."""
        found = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            module = _module_running_forward(frame)
            if (
                module is not None
                and child in set(module.modules())
                and self._observer.wants(module)
            ):
                found = frame, module
            frame = frame.f_back
        if found is None:
            return False
        frame, module = found
        current = self._begin(module, *_arguments_of(frame))
        earlier = sys.gettrace()

        def on_event(_frame: FrameType, event: str, output: object) -> Callable[..., Any]:
            if event == "return":
                sys.settrace(earlier)
                if current is not None:
                    self._guard(self._end, current, output)
                    current.watching.close()
                self._pause(-1)
            return on_event

        self._pause(1, listening=current is not None and current.tapped is not None)
        frame.f_trace, frame.f_trace_lines = on_event, False
        sys.settrace(earlier or (lambda *_: None))
        return True


def _module_running_forward(frame: FrameType) -> torch.nn.Module | None:
    code = frame.f_code
    if not code.co_argcount or code.co_varnames[0] != "self":
        return None
    module = frame.f_locals.get("self")
    if not isinstance(module, torch.nn.Module):
        return None
    forwards = (module.forward, type(module).forward, inspect.unwrap(type(module).forward))
    return module if any(getattr(each, "__code__", None) is code for each in forwards) else None


def _arguments_of(frame: FrameType) -> tuple[tuple[object, ...], dict[str, object]]:
    names, rest, keywords, values = inspect.getargvalues(frame)
    kwargs = dict(values[keywords]) if keywords else {}
    positional = frame.f_code.co_argcount
    kwargs |= {name: values[name] for name in names[positional:]}
    if not rest:
        return (), {name: values[name] for name in names[1:positional]} | kwargs
    return (*(values[name] for name in names[1:positional]), *values[rest]), kwargs
