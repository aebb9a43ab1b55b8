"""Taps the subject's modules while it trains. It changes no number."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...support import models
from ...support.patching import Guard
from ...support.ranks import is_first_on_its_machine
from ...trace.findings import Law
from ...trace.measures import Measure, Tokens
from ..passes import Pass, autocast_for, runs_under_dynamo
from ..refusals import require_no_vmap
from .buffers import BufferWatch
from .choices import MOST_SCORES, Choice, watch_topk
from .functions import FunctionCall, FunctionWatch
from .gradient_taps import GradientTaps, watch_gradients
from .recomputation import Recomputation
from .taps import Arguments, Call, Keeper, Taps, boundary, words_in
from .whole_keeper import WholeKeeper

# Once a step's taps hold this much, its later passes are left alone.
_STEP_BYTES = 1 << 30


@dataclass
class Heard:
    """In one step."""

    passes: list[tuple[Pass, Taps]] = field(default_factory=list)
    functions: list[FunctionCall] = field(default_factory=list)
    #: each within that module
    measures: list[tuple[torch.nn.Module, Measure]] = field(default_factory=list)
    notices: set[str] = field(default_factory=set)
    #: in the model, once the step is over
    paths: dict[torch.nn.Module, str] = field(default_factory=dict)
    laws: list[Law] = field(default_factory=list)
    whole: list[Measure] = field(default_factory=list)  # across ranks, or of repeated passes


@dataclass(eq=False)
class _Tapped:
    """What only this process needs of a pass. Like the pass, it is freed with its graph."""

    keeper: Keeper
    paths: dict[torch.nn.Module, str]
    gradients: GradientTaps | None
    calls: dict[torch.nn.Module, list[tuple[Taps, Call]]] = field(
        default_factory=lambda: defaultdict(list)
    )

    @property
    def taps(self) -> Taps:
        return self.keeper.taps


class Listener:
    def __init__(
        self,
        stack: ExitStack,
        guard: Guard,
        has_plain_twin: Callable[[torch.nn.Module], bool],
    ) -> None:
        """Gradients are tapped only in a module that `has_plain_twin`, to compare them with."""
        self.recording = False
        self.heard = Heard()
        #: For a sampled pass, its keeper if it is to be tapped.
        self.keeper_for: Callable[[Pass], Keeper | None] = lambda _: None
        self._guard, self._has_plain_twin = guard, has_plain_twin
        self._functions = FunctionWatch(stack, guard, self._place_of_function)
        self._original = original = torch.nn.Module.__call__
        self._pass: Pass | None = None
        self._is_eager = False
        self._in_pass = stack.enter_context(ExitStack())
        self._open: list[Call] = []
        self._again: Recomputation | None = None
        self._again_in: list[Pass] = []
        self._running: list[torch.nn.Module] = []  # modules

        def call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> object:
            if torch.compiler.is_compiling() or runs_under_dynamo():
                return original(module, *args, **kwargs)
            guard(require_no_vmap)
            return self._call(module, args, kwargs)

        #: Stands in for `Module.__call__` within a pass, forward and backward.
        self.module_call = call

    def take(self) -> Heard:
        heard, self.heard = self.heard, Heard()
        heard.functions = self._functions.take()
        return heard

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_recording, self.recording = self.recording, False
        try:
            yield
        finally:
            self.recording = was_recording

    @contextmanager
    def eagerly(self, keeper: Keeper | None) -> Iterator[None]:
        """For a pass of our own, during which nothing is compiled."""
        earlier, self.keeper_for, self._is_eager = self.keeper_for, lambda _: keeper, True
        try:
            yield
        finally:
            self.keeper_for, self._is_eager = earlier, False

    def begin(self, current: Pass) -> None:
        self._in_pass.close()
        self._pass, self._running, self._open = current, [current.module], []
        if (current.compiled or models.is_compiled(current.module)) and not self._is_eager:
            if not current.sampled:
                self._give_up_compiled("the model is")
            return
        watch_topk(self._in_pass, lambda *found: self._guard(self._keep_choice, *found))
        if (keeper := self._keeper_of(current)) is None:
            return
        taps = keeper.taps
        paths = {
            each: models.plain_name(path)
            for path, each in current.module.named_modules()
            if each not in keeper.untapped
        }
        gradients = GradientTaps(keeper) if self._has_plain_twin(current.module) else None
        current.tapped = _Tapped(keeper, paths, gradients)
        if gradients is not None:
            gradients.see_parameters(_parameters_of(current.module, "", recurse=True))
            gradients.enter(taps.root, {})
        self._open = [taps.root]

    def _keeper_of(self, current: Pass) -> Keeper | None:
        if current.sampled:
            return self.keeper_for(current)
        if not is_first_on_its_machine():  # the whole step's replay has the other ranks' passes
            return None
        if sum(taps.bytes for _, taps in self.heard.passes) > _STEP_BYTES:
            self.heard.notices.add(
                "modules were judged in each step's first passes only, which take a gigabyte"
            )
            return None
        return WholeKeeper(Taps(Call(""), Tokens.of(current.named)), self.heard.notices)

    def end(self, current: Pass, output: object) -> None:
        if current.tapped is not None:
            self._leave(current.tapped, ((), {}), {}, output)
        self._in_pass.close()
        self._pass, self._running = None, []

    @contextmanager
    def in_backward(
        self,
        passes: Sequence[Pass],
        roots: Sequence[torch.Tensor],
        gradients: Sequence[torch.Tensor],
        working: torch.dtype,
    ) -> Iterator[None]:
        tapped = [each for each in passes if each.tapped is not None]
        calls: dict[torch.nn.Module, list[tuple[Taps, Call]]] = defaultdict(list)
        for each in tapped:
            for module, own in each.tapped.calls.items():
                calls[module] += own
        self._again, self._again_in = Recomputation(calls, working), tapped
        buffers = BufferWatch({key: one for e in tapped for key, one in e.tapped.paths.items()})
        with ExitStack() as stack:
            every = [each.tapped.gradients for each in tapped if each.tapped.gradients]
            if every:
                watch_gradients(stack, every, roots, gradients)
            try:
                yield
            finally:
                again, self._again, self._again_in = self._again, None, []
        self.heard.laws += buffers.laws(again.modules)
        self.heard.measures += [(tapped[0].module, each) for each in again.measures]
        known = [each for each, _ in self.heard.passes]
        self.heard.passes += [
            (each, each.tapped.taps)
            for each in tapped
            if each.tapped.gradients and each not in known and not each.sampled
        ]

    def before_inner_backward(
        self, stack: ExitStack, roots: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]
    ) -> None:
        """That of a reentrant checkpoint."""
        self._functions.before_inner_backward()
        if self._again is not None and self._again.gradients:
            every, self._again.gradients = list(self._again.gradients.values()), {}
            watch_gradients(stack, every, roots, gradients)

    def _call(
        self, module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        # A wrapper of FSDP1 or of checkpointing has the name of what it holds.
        compiled = models.is_compiled(module) and not self._is_eager
        if models.wrapped_by(module) is not None and not compiled:
            return self._original(module, *args, **kwargs)
        self._running.append(module)
        with _disable_current_modes():
            leave = self._guard(self._enter, module, (args, kwargs), compiled)
        output, listening = None, torch.nn.Module.__call__
        try:
            if compiled:
                torch.nn.Module.__call__ = self._original
            output = self._original(module, *args, **kwargs)
            return output
        finally:  # a checkpoint ends its recomputation early by raising
            if compiled and torch.nn.Module.__call__ is self._original:
                torch.nn.Module.__call__ = listening
            with _disable_current_modes():
                if leave is not None:
                    self._guard(leave, output)
            del self._running[-1:]

    def _enter(
        self, module: torch.nn.Module, arguments: Arguments, compiled: bool
    ) -> Callable[[object], None] | None:
        """Returns what takes the call's output."""
        inputs = boundary((*arguments[0], arguments[1]), "in")
        if self._again is not None:
            return self._enter_again(self._again, module, inputs)
        tapped = self._pass and self._pass.tapped
        if not tapped or module not in tapped.paths or not self._open:
            return None
        call = Call(tapped.paths[module], words_in(arguments))
        if compiled:
            self._give_up_compiled("some modules are")
        if not tapped.taps.root.children and self._pass is not None:
            tapped.taps.autocast = autocast_for(self._pass.module)
        self._open[-1].children.append(call)
        self._open.append(call)
        tapped.calls[module].append((tapped.taps, call))
        tapped.keeper.enter(call, module, inputs)
        if tapped.gradients is not None and torch.is_grad_enabled():
            tapped.gradients.see_parameters(_parameters_of(module, call.path))
            tapped.gradients.enter(call, inputs)
        return lambda output: self._leave(tapped, arguments, inputs, output)

    def _leave(
        self,
        tapped: _Tapped,
        arguments: Arguments,
        inputs: dict[str, torch.Tensor],
        output: object,
    ) -> None:
        call, outputs = self._open.pop(), boundary(output, "out")
        call.blurred |= not {*map(id, inputs.values())}.isdisjoint(map(id, outputs.values()))
        tapped.keeper.leave(call, arguments, output)
        if tapped.gradients is not None and call.with_graph:
            tapped.gradients.leave(outputs)

    def _enter_again(
        self, again: Recomputation, module: torch.nn.Module, inputs: dict[str, torch.Tensor]
    ) -> Callable[[object], None]:
        first, gradients = again.enter(module, inputs), None
        if first is not None and not first[1].with_graph and torch.is_grad_enabled():
            taps, call = first
            tapped = next(each.tapped for each in self._again_in if each.tapped.taps is taps)
            if tapped.gradients is not None:
                gradients = again.gradients.setdefault(taps, GradientTaps(tapped.keeper))
                gradients.share_parameters(tapped.gradients)
                gradients.see_parameters(_parameters_of(module, call.path))
                gradients.enter(call, inputs)

        def leave(output: object) -> None:
            outputs = boundary(output, "out")
            again.leave(outputs)
            if gradients is not None:
                gradients.leave(outputs)

        return leave

    def _keep_choice(self, scores: torch.Tensor, result: torch.return_types.topk) -> None:
        current = self._pass
        if current is None or (scores.numel() > MOST_SCORES and not current.sampled):
            return
        with _disable_current_modes():
            if not current.sampled:
                copies = (each.detach().to("cpu", copy=True) for each in (scores, result.indices))
                current.choices.append(Choice(*copies))
            if self._open:
                current.tapped.keeper.choose(self._open[-1], result.indices)

    def _innermost(self) -> tuple[Pass, str] | None:
        """The pass that is running, and the path of the module that is."""
        for current in [self._pass] if self._pass else self._again_in:
            paths = current.tapped.paths if current.tapped else {current.module: ""}
            return current, next(
                (paths[each] for each in reversed(self._running) if each in paths), ""
            )
        return None

    def _place_of_function(self) -> tuple[torch.nn.Module | None, str, Tokens | None] | None:
        if not self.recording:
            return None
        if (found := self._innermost()) is None:
            return None, "", None
        current, path = found
        if not current.tapped or (current.sampled and path):  # the twin judges those
            return None
        return current.module, path, None if current.sampled else current.tapped.taps.tokens

    def _give_up_compiled(self, what: str) -> None:
        self.heard.notices.add(
            f"{what} compiled, and taps would change the graph, so nothing inside was judged on "
            "its own inputs; run with TORCHDYNAMO_DISABLE=1 for that"
        )


def _parameters_of(
    module: torch.nn.Module, path: str, recurse: bool = False
) -> Iterator[tuple[str, torch.Tensor | None]]:
    for inner, each in module.named_modules() if recurse else [("", module)]:
        own = each._parameters  # ZeRO's own look-up may gather, and TorchScript's is no dict
        for key, tensor in dict.items(own) if isinstance(own, dict) else own.items():
            yield models.plain_name(f"{path}.{inner}.{key}"), tensor
