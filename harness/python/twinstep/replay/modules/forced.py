"""Runs a plain model on one of the subject's passes, with every module given the subject's inputs.

At each boundary the tensor that arrives is handed to `see`, and the subject's takes its place. The
gradients that the subject's modules got are known beforehand, so a module's backward runs as soon
as its forward has, and its graph is freed. What a module computes between its children is its own.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...capture.modules.choices import watch_topk
from ...capture.modules.taps import Arguments, Call, Taps, boundary, total, words_in
from ...support import models
from ...support.patching import wrap


@dataclass(frozen=True)
class Point:
    """One result of a module's own code."""

    call: Call
    direction: str
    quantity: str
    key: Hashable  # tells it from the call's others
    parameter: str = ""


#: Takes a point, the subject's result there and the plain model's.
See = Callable[[Point, Any, torch.Tensor], None]


@dataclass
class Frame:
    call: Call
    #: calls so far, by path and words
    children: Counter[tuple[str, ...]] = field(default_factory=Counter)
    matched: set[Call] = field(default_factory=set)
    choices: int = 0
    #: What its code starts from: each leaf with its point, and the subject's terms of its gradient.
    sources: list[tuple[torch.Tensor, Point, Sequence[torch.Tensor]]] = field(default_factory=list)
    #: For a child's output, that as the child made it, which a hook may have kept.
    originals: dict[Point, torch.Tensor] = field(default_factory=dict)
    #: with their gradients
    sinks: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)


def _end_backward_at(output: torch.Tensor) -> None:
    """Its gradient can still be read. What lies behind it is the child's, and has been judged."""
    if output.grad_fn is not None:
        output.grad_fn.register_prehook(
            lambda gradients: tuple(
                None if each is None else torch.zeros_like(each) for each in gradients
            )
        )


class _Finished(BaseException):
    """No call that is wanted is left."""


class ForcedRun:
    def __init__(
        self,
        module: torch.nn.Module,
        taps: Taps,
        unmatched: set[Call],
        see: See,
        given: Callable[[torch.Tensor], torch.Tensor],
        wanted: Collection[Call] | None,
    ) -> None:
        """Calls that turn out to have other outputs are added to `unmatched`, and the run must then
        be repeated. `given` turns a tensor of the subject's into what this run starts from. With
        `wanted`, only those calls get that, and only they run backward."""
        self._taps, self._unmatched, self._see = taps, unmatched, see
        self._given, self._wanted = given, wanted
        self._left = None if wanted is None else set(wanted)
        self._paths = {each: path for path, each in module.named_modules()}
        self._leaves = dict(module.named_parameters(remove_duplicate=False))
        self._frames = [Frame(taps.root)]
        self._within: dict[str, list[str]] = {}  # each module's parameters that can be seen
        for name in sorted(taps.parameters):
            words = name.split(".")
            for count in range(len(words)):
                self._within.setdefault(".".join(words[:count]), []).append(name)

    def run(self, forward: Callable[[], object]) -> None:
        """`forward()` calls the module."""
        original = torch.nn.Module.__call__

        def call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> object:
            return self._call(original, module, args, kwargs)

        with ExitStack() as stack, suppress(_Finished):
            stack.callback(setattr, torch.nn.Module, "__call__", original)
            torch.nn.Module.__call__ = call
            watch_topk(stack, self._choose)
            for each in (one for one in self._paths if vars(one).get("gradient_checkpointing")):
                stack.callback(setattr, each, "gradient_checkpointing", True)
                each.gradient_checkpointing = False
            for each, path in self._paths.items():
                if path in self._taps.skipped:
                    wrap(stack, each, "forward", partial(self._pass_over, path))
            self._finish(self._frames[0], boundary(forward(), "out"))

    def _pass_over(self, path: str, *_: object, **__: object) -> object:
        """The subject's results, which a hook may collect; or NaN where none were kept."""
        outline, call = self._taps.skipped[path], self._frames[-1].call
        call, results = call if call.path == path else Call(path), {}
        for key, like in boundary(outline, "out").items():
            dtype, is_float = like.dtype, like.is_floating_point()
            if is_float and not torch.is_autocast_enabled("cpu"):  # this may be the wide run
                dtype = torch.promote_types(dtype, next(iter(self._leaves.values())).dtype)
            with _disable_current_modes():
                result = torch.full((), math.nan if is_float else 0, dtype=dtype).expand(like.shape)
                result = call.values.get(key, result).detach().to(dtype)
            results[id(like)] = result.requires_grad_(key in call.gradients).clone()
        return models.replaced(outline, results)

    def _twin_of(self, module: torch.nn.Module, arguments: Arguments) -> Call | None:
        frame, path = self._frames[-1], self._paths.get(module)
        if not path:
            return None
        # The subject may have called it from within a module that has no twin.
        twins = [each for each in self._candidates(frame.call) if each.path == path]
        words = words_in(arguments)
        alike = [each for each in twins if each.words == words]
        twins, key = (alike, (path, *words)) if alike else (twins, (path,))
        frame.children[key] += 1
        if len(twins) < frame.children[key]:
            return None
        twin, inputs = twins[frame.children[key] - 1], boundary((*arguments[0], arguments[1]), "in")
        own = {key: each.shape for key, each in twin.values.items() if key.startswith("in")}
        fits = own == {key: each.shape for key, each in inputs.items()}
        if not fits or twin.blurred:
            self._unmatched.add(twin)
        return None if twin in self._unmatched else twin

    def _candidates(self, call: Call) -> list[Call]:
        return [
            one
            for each in call.children
            for one in [each, *(self._candidates(each) if each in self._unmatched else ())]
        ]

    def _call(
        self,
        original: Callable[..., object],
        module: torch.nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        if (twin := self._twin_of(module, (args, kwargs))) is None:
            return original(module, *args, **kwargs)
        self._frames[-1].matched.add(twin)
        return self._call_twin(partial(original, module), module, (*args, kwargs), Frame(twin))

    def _call_twin(
        self,
        forward: Callable[..., object],
        module: torch.nn.Module,
        arguments: tuple[object, ...],
        frame: Frame,
    ) -> object:
        parent, twin, stand_ins = self._frames[-1], frame.call, {}
        for key, arrived in boundary(arguments, "in").items():
            self._show(
                Point(parent.call, "forward", f"input to {twin.path}", (twin, key)),
                twin.values[key],
                arrived,
            )
            self._feed(parent, arrived, twin.gradients.get(key, ()))
            stand_ins[id(arrived)] = self._source(
                frame, Point(twin, "backward", "input's gradient", key), twin, key, arrived
            )
        if twin.indices is not None:
            given = (each for _, each in models.tensors_in(arguments) if each.dtype == torch.long)
            point = Point(parent.call, "forward", f"experts for {twin.path}", (twin, "indices"))
            self._show(point, twin.indices.double(), next(given).double())
        self._frames.append(frame)
        *args, kwargs = models.replaced(arguments, stand_ins)
        # A checkpoint around it would compute it again from other inputs.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
            output = forward(*args, **kwargs)
        self._frames.pop()

        outputs = boundary(output, "out")
        shared = [key for key in outputs if key in twin.values]
        if not shared or any(outputs[key].shape != twin.values[key].shape for key in shared):
            self._unmatched.add(twin)
            return output
        self._finish(frame, outputs)
        if self._left is not None:
            self._left.discard(twin)
            if not self._left:
                raise _Finished
        stand_ins = {id(each): each.detach() for each in outputs.values()}
        for key in shared:
            point = Point(parent.call, "backward", f"gradient for {twin.path}", (twin, key))
            if outputs[key].requires_grad and module._forward_hooks:
                parent.originals[point] = outputs[key]
                _end_backward_at(outputs[key])
            stand_ins[id(outputs[key])] = self._source(parent, point, twin, key, outputs[key])
        return models.replaced(output, stand_ins)

    def _show(self, point: Point, found: object, own: torch.Tensor) -> None:
        if point.call.judged:
            with _disable_current_modes():
                self._see(point, found, own.detach())

    def _wants(self, frame: Frame) -> bool:
        return frame.call.judged and (self._wanted is None or frame.call in self._wanted)

    def _placed(self, frame: Frame, recorded: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        with _disable_current_modes():
            changes = recorded.is_floating_point() and self._wants(frame)
            return torch.empty_like(like).copy_(self._given(recorded) if changes else recorded)

    def _source(
        self, frame: Frame, point: Point, twin: Call, key: str, like: torch.Tensor
    ) -> torch.Tensor:
        leaf = self._placed(frame, twin.values[key], like.detach())
        if key not in twin.gradients:
            return leaf
        frame.sources.append((leaf.requires_grad_(), point, twin.gradients[key]))
        return leaf.clone()  # which may be written to

    def _feed(self, frame: Frame, tensor: torch.Tensor, pieces: Sequence[torch.Tensor]) -> None:
        """Later nodes run first, so the terms are added in the subject's order."""
        for piece in reversed(pieces if tensor.requires_grad and self._wants(frame) else ()):
            like = torch.empty_like(piece, dtype=tensor.dtype, device=tensor.device)
            frame.sinks.append((tensor.clone(), self._placed(frame, piece, like)))

    def _show_outputs(
        self, call: Call, outputs: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Returns those that the subject has too."""
        shown = {}
        for key, own in outputs.items():
            found = call.values.get(key)
            if found is None or found.shape != own.shape:
                continue
            if own.is_floating_point():
                self._show(Point(call, "forward", "output", key), found, own)
                shown[key] = own
            elif call.choices and self._taps.by_row:  # which no run of the whole will meet
                self._show(Point(call, "forward", "indices", key), found.double(), own.double())
        return shown

    def _finish(self, frame: Frame, outputs: Mapping[str, torch.Tensor]) -> None:
        call = frame.call
        for key, own in self._show_outputs(call, outputs).items():
            self._feed(frame, own, call.gradients.get(key, ()))
        lacking = (key for key, each in call.gradients.items() if each and key.startswith("out"))
        if (
            call.with_graph
            and not call.blurred
            and all(
                key in outputs and outputs[key].shape == call.values[key].shape for key in lacking
            )
        ):
            self._backward(frame)

    def _backward(self, frame: Frame) -> None:
        sources = [*frame.sources, *self._parameters_of(frame)]
        if not sources or not self._wants(frame):
            return
        leaves = [*(each[0] for each in sources), *frame.originals.values()]
        gradients: Sequence[torch.Tensor | None] = [None] * len(leaves)
        if frame.sinks:
            sinks, given = zip(*frame.sinks, strict=True)
            with torch.autocast(sinks[0].device.type, enabled=False):
                gradients = torch.autograd.grad(
                    sinks, leaves, given, retain_graph=True, allow_unused=True
                )
        by_hooks = dict(zip(frame.originals, gradients[len(sources) :], strict=True))
        for (leaf, point, pieces), own in zip(sources, gradients, strict=False):
            if (more := by_hooks.get(point)) is not None:
                own = more if own is None else own + more
            if own is None and not pieces:
                continue
            with _disable_current_modes():
                found = total(pieces, leaf.detach().cpu())
                own = torch.zeros_like(leaf) if own is None else own.to_dense()
            self._show(point, found, own)

    def _parameters_of(
        self, frame: Frame
    ) -> list[tuple[torch.Tensor, Point, Sequence[torch.Tensor]]]:
        """With the subject's terms from all calls within it that were not judged apart."""
        terms: dict[str, list[torch.Tensor]] = {}
        waiting = [frame.call]
        while waiting:
            call = waiting.pop()
            for name, pieces in call.parameter_gradients.items():
                terms.setdefault(name, []).extend(pieces)
            waiting += [each for each in call.children if each not in frame.matched]
        return [
            (
                leaf,
                Point(frame.call, "backward", "parameter's gradient", name, name),
                terms.get(name, ()),
            )
            for name in dict.fromkeys([*self._within.get(frame.call.path, ()), *terms])
            if (leaf := self._leaves.get(name)) is not None
            and leaf.requires_grad
            and all(each.shape == leaf.shape for each in terms.get(name, ()))
        ]

    def _choose(self, scores: torch.Tensor, result: torch.return_types.topk) -> torch.Tensor | None:
        frame = self._frames[-1]
        number, frame.choices = frame.choices, frame.choices + 1
        theirs = frame.call.choices[number] if number < len(frame.call.choices) else None
        if theirs is None or theirs.shape != result.indices.shape:
            return None
        self._show(Point(frame.call, "forward", "choice", number), (theirs, result.indices), scores)
        return theirs.to(scores.device)
