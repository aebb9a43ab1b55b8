"""Sees the gradients that cross modules' boundaries.

A node of our own in the graph would change the order in which gradients are added. So each tapped
tensor is only marked, and hooks copy what arrives on the edges that lead to it. Autograd numbers
its nodes as it makes them, which tells whether an edge comes from within a call.
"""

import bisect
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch.autograd.graph import Node

from ..layouts.parts import is_flat
from ..nodes import leaf_behind
from .taps import Call, Keeper, Receiver

_MARK = "twinstep.taps"
#: A node's result, and who takes it.
_Route = tuple[int, Keeper, list[Receiver]]


def _next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


@dataclass(eq=False)
class Span:
    """The nodes that one call has made."""

    call: Call
    parent: "Span | None"
    begin: int
    end: float = float("inf")

    def has(self, number: float) -> bool:
        return self.begin <= number < self.end


class GradientTaps:
    """For one pass, or for what a reentrant checkpoint repeats of it."""

    def __init__(self, keeper: Keeper) -> None:
        self.keeper, self._taps = keeper, keeper.taps
        self._spans: list[Span] = []
        self._open: Span | None = None
        # which have no node to mark
        self._leaves: dict[int, tuple[torch.Tensor, list[tuple[GradientTaps, Span, str]]]] = {}
        self._parameters: dict[int, tuple[torch.Tensor, str]] = {}
        self._views: list[tuple[torch.Tensor, int, Call]] = []

    def see_parameters(self, named: Iterable[tuple[str, torch.Tensor | None]]) -> None:
        for name, each in named:
            if each is None:
                continue
            if type(each) is torch.nn.Parameter and each.requires_grad and not is_flat(each):
                self._taps.parameters.add(self._parameters.setdefault(id(each), (each, name))[1])

    def share_parameters(self, first: "GradientTaps") -> None:
        self._parameters = first._parameters

    def enter(self, call: Call, inputs: dict[str, torch.Tensor]) -> None:
        call.with_graph = True
        self._open = Span(call, self._open, _next_node_number())
        self._spans.append(self._open)
        self._mark(self._open, inputs)

    def leave(self, outputs: dict[str, torch.Tensor]) -> None:
        assert self._open is not None
        span, self._open = self._open, self._open.parent
        span.end = _next_node_number()
        self._mark(span, outputs)

    def _mark(self, span: Span, tensors: dict[str, torch.Tensor]) -> None:
        for key, tensor in tensors.items():
            if not tensor.requires_grad:
                continue
            span.call.gradients.setdefault(key, [])
            if tensor.grad_fn is None:
                marks = self._leaves.setdefault(id(tensor), (tensor, []))[1]
            else:
                marks = tensor.grad_fn.metadata.setdefault((_MARK, tensor.output_nr), [])
            marks.append((self, span, key))
            if tensor._is_view():
                self._views.append((tensor.detach(), tensor._version, span.call))

    def begin_backward(self) -> None:
        # Writing to a view leads its gradient past the node that was marked.
        for view, version, call in self._views:
            call.blurred |= view._version != version
        self._views = []

    def receivers(self, source: float, node: Node, number: int) -> list[Receiver]:
        """Of what the node numbered `source` sends to that output of `node`."""
        leaf = getattr(node, "variable", None)
        marks = (
            node.metadata.get((_MARK, number), [])
            if leaf is None
            else self._leaves.get(id(leaf), (None, []))[1]
        )
        found: list[Receiver] = [
            (span.call, key, None)
            for owner, span, key in marks
            if owner is self and (source >= span.end if key.startswith("out") else span.has(source))
        ]
        if leaf is None and not _follows_from_a_weight(node):
            self._blur_what_is_bypassed(source, node._sequence_nr(), {each[1] for each in marks})
        parameter, name = self._parameters.get(id(leaf_behind(node)), (None, ""))
        if parameter is not None and (span := self._span_of(source)) is not None:
            found.append((span.call, name, parameter.dtype))
        return found

    def _span_of(self, number: float) -> Span | None:
        index = bisect.bisect_right(self._spans, number, key=lambda each: each.begin)
        span = self._spans[index - 1] if index else None
        while span is not None and number >= span.end:
            span = span.parent
        return span

    def _blur_what_is_bypassed(self, source: float, target: float, marked: set[Span]) -> None:
        """A tensor may cross a boundary as no argument or output, as in a cache or an attribute."""
        for inside, outside in ((target, source), (source, target)):
            span = self._span_of(inside)
            while span is not None and not span.has(outside):
                enters_the_pass = inside == source and span.call is self._taps.root
                span.call.blurred |= span not in marked and not enters_the_pass
                span = span.parent


def _follows_from_a_weight(node: Node | None) -> bool:
    """As autocast's copies and FSDP1's views do, which are made before the call that uses them."""
    while node is not None and node.name().startswith(("ToCopy", "View", "Split")):
        node = node.next_functions[0][0]
    return isinstance(getattr(node, "variable", None), torch.nn.Parameter)


def watch_gradients(
    stack: ExitStack,
    every: Sequence[GradientTaps],
    roots: Sequence[torch.Tensor],
    gradients: Sequence[torch.Tensor],
) -> None:
    """Call it before backward runs from those roots."""

    def routes_of(index: int, source: float, node: Node, number: int) -> list[_Route]:
        return [
            (index, each.keeper, found)
            for each in every
            if (found := each.receivers(source, node, number))
        ]

    for each in every:
        each.begin_backward()
    waiting, seen = [], set()
    for root, gradient in zip(roots, gradients, strict=True):
        edge = torch.autograd.graph.get_gradient_edge(root)
        _deliver(routes_of(0, 2**63, edge.node, edge.output_nr), [gradient], None)
        waiting.append(edge.node)
    while waiting:
        node = waiting.pop()
        if node in seen or isinstance(leaf_behind(node), torch.nn.Parameter):
            continue
        seen.add(node)
        edges = [(i, edge) for i, edge in enumerate(node.next_functions) if edge[0] is not None]
        routes = [one for i, edge in edges for one in routes_of(i, node._sequence_nr(), *edge)]
        if routes:
            stack.callback(node.register_hook(partial(_deliver, routes)).remove)
        waiting += [edge[0] for _, edge in edges]


def _deliver(routes: Sequence[_Route], gradients: Sequence[torch.Tensor | None], _: object) -> None:
    with torch.utils._python_dispatch._disable_current_modes():
        for index, keeper, receivers in routes:
            if (gradient := gradients[index]) is not None:
                keeper.receive(gradient, receivers)
