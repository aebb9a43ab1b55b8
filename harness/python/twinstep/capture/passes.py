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
from ..support.patching import Guard

#: A node of the autograd graph, and which of its forward outputs is meant.
Edge = tuple[Any, int]
_MARK = "twinstep"


@dataclass(eq=False)
class Pass:
    """One forward pass. Only its graph refers to it, so one that has no backward is soon freed."""

    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    buffers: dict[str, Any] = field(default_factory=dict)  # as they were before it
    modes: list[bool] = field(default_factory=list)  # `training`, of each submodule
    autocast: Any = None
    compiled: bool = False
    random_state: list[Any] = field(default_factory=list)
    drew_random_numbers: bool = False
    inputs: list[Edge] = field(default_factory=list)  # of arguments that need a gradient
    outputs: dict[str, Any] = field(default_factory=dict)  # detached
    versions: dict[str, int] = field(default_factory=dict)
    choices: list[Any] = field(default_factory=list)  # that topk made
    tapped: Any = None  # the listener's

    @property
    def named(self) -> dict[str, Any]:
        return models.named_arguments(self.module, self.args, self.kwargs)


def marks_of(edge: Edge) -> list[tuple[Pass, str]]:
    """The passes that gave this tensor as an output, each with its key."""
    marks: list[tuple[Pass, str]] = edge[0].metadata.get((_MARK, edge[1]), [])
    return marks


def edge_of(tensor: Any) -> Edge:
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def through_copies(edge: Edge) -> Edge:
    """accelerate hands out a copy in fp32, and ZeRO-3 an alias, while the model's own loss uses
    the original."""
    while edge[0].name().startswith(("ToCopyBackward", "PreBackwardFunction")):
        edge = edge[0].next_functions[edge[1]]
    return edge


def random_state() -> list[Any]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpu]


def autocast_for(module: Any) -> Any:
    """Its dtype, if it is on."""
    device = next(module.parameters()).device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def begin_pass(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Pass:
    plain = models.uncompiled(module)
    return Pass(
        plain,
        models.copied(args),
        models.copied(dict(kwargs)),
        buffers=models.copied(dict(plain.named_buffers(remove_duplicate=False))),
        modes=[each.training for each in plain.modules()],
        autocast=autocast_for(plain),
        compiled=plain is not module,
        random_state=random_state(),
        inputs=[
            edge_of(each) for _, each in models.tensors_in((args, kwargs)) if each.requires_grad
        ],
    )


def end_pass(current: Pass, output: Any) -> None:
    current.drew_random_numbers = not all(map(torch.equal, current.random_state, random_state()))
    for key, tensor in models.tensors_in(output):
        if not tensor.is_floating_point():
            continue
        current.outputs[key], current.versions[key] = tensor.detach(), tensor._version
        if tensor.grad_fn is not None and edge_of(tensor) not in current.inputs:
            current.compiled |= "Compiled" in tensor.grad_fn.name()
            for node, number in {edge_of(tensor), through_copies(edge_of(tensor))} - {
                *current.inputs
            }:
                if not hasattr(node, "variable"):  # a parameter's node outlives the pass
                    node.metadata.setdefault((_MARK, number), []).append((current, key))


def runs_under_dynamo() -> bool:
    callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)
    return callback() not in (None, False)


class Inside(Protocol):
    """Listens to the modules within a pass."""

    module_call: Any

    def begin(self, current: Pass) -> None: ...
    def end(self, current: Pass, output: Any) -> None: ...


class PassWatch:
    """Wraps `Module.__call__`, but not within a pass, so torch.compile never meets this wrapper."""

    def __init__(
        self,
        stack: ExitStack,
        guard: Guard,
        wants: Callable[[Any], bool],
        on_start: Callable[[Any], bool],
        on_call: Callable[[Any], None],
        inside: Inside | None = None,
    ) -> None:
        """`wants(module)` is false for one that is no model, or only holds one. `on_start(module)`
        announces a pass with gradients, and says whether to record it. `on_call(module)` comes
        before both, and before a pass without gradients too."""
        self.without_gradient: deque[Pass] = deque(maxlen=4)  # as a reference model's are
        self._guard, self._wants, self._on_start = guard, wants, on_start
        self._on_call, self._inside = on_call, inside
        self._original = original = torch.nn.Module.__call__
        self._pauses = 0
        self._closed = False

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._pauses or runs_under_dynamo():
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

    def _close(self) -> None:
        self._closed = True
        torch.nn.Module.__call__ = self._original

    def _call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._guard(self._on_call, module)
        if not torch.is_grad_enabled():
            with self.paused():
                output = self._original(module, *args, **kwargs)
            self._guard(self._keep_without_gradient, module, args, kwargs, output)
            return output
        if self._guard(self._follow_direct_forward, module):
            return torch.nn.Module.__call__(module, *args, **kwargs)
        if not self._guard(self._wants, module):
            return self._original(module, *args, **kwargs)
        current = self._guard(self._begin, module, args, kwargs)
        output = None
        try:
            with self.paused(listening=current is not None and current.tapped is not None):
                output = self._original(module, *args, **kwargs)
        finally:
            if current is not None:
                self._guard(self._end, current, output)
        return output

    def _begin(self, module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Pass | None:
        current = begin_pass(module, args, kwargs) if self._on_start(module) else None
        if current is not None and self._inside is not None:
            self._inside.begin(current)
        return current

    def _end(self, current: Pass, output: Any) -> None:
        if self._inside is not None:
            self._inside.end(current, output)
        end_pass(current, output)

    def _keep_without_gradient(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        outputs = dict(models.tensors_in(output))
        self.without_gradient.append(Pass(models.unwrapped(module), args, kwargs, outputs=outputs))

    def _follow_direct_forward(self, child: Any) -> bool:
        """`model.forward(...)` meets no hook, so it is found on the stack when it calls a child."""
        found = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            module = _module_running_forward(frame)
            if module is not None and child in set(module.modules()) and self._wants(module):
                found = frame, module
            frame = frame.f_back
        if found is None:
            return False
        frame, module = found
        current = self._begin(module, *_arguments_of(frame))
        earlier = sys.gettrace()

        def on_event(_frame: FrameType, event: str, output: Any) -> Any:
            if event == "return":
                sys.settrace(earlier)
                self._pause(-1)
                if current is not None:
                    self._guard(self._end, current, output)
            return on_event

        self._pause(1, listening=current is not None and current.tapped is not None)
        frame.f_trace, frame.f_trace_lines = on_event, False
        sys.settrace(earlier or (lambda *_: None))
        return True


def _module_running_forward(frame: FrameType) -> Any:
    code = frame.f_code
    if not code.co_argcount or code.co_varnames[0] != "self":
        return None
    module = frame.f_locals.get("self")
    if not isinstance(module, torch.nn.Module):
        return None
    forwards = (module.forward, type(module).forward, inspect.unwrap(type(module).forward))
    return module if any(getattr(each, "__code__", None) is code for each in forwards) else None


def _arguments_of(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    names, rest, keywords, values = inspect.getargvalues(frame)
    kwargs = dict(values[keywords]) if keywords else {}
    positional = frame.f_code.co_argcount
    kwargs |= {name: values[name] for name in names[positional:]}
    if not rest:
        return (), {name: values[name] for name in names[1:positional]} | kwargs
    return (*(values[name] for name in names[1:positional]), *values[rest]), kwargs
