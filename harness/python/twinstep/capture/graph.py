"""Reads the graph of one backward pass: which outputs the loss uses, and their gradients."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ..support import models
from .layouts.parts import whole
from .passes import Edge, Pass, edge_of, marks_of, through_copies

_RESHAPING = ("View", "UnsafeView", "Reshape", "Transpose", "Permute", "Clone", "ToCopy")
_MOVING = (*_RESHAPING, "Slice", "Select", "Index", "Cat", "Split", "Alias", "Squeeze", "Unsqueeze")
_SUMMING = ("Mean", "Sum", "Div", "ToCopy", "Index", "View", "Masked")
_PRODUCTS = ("Mm", "Addmm", "Bmm", "Baddbmm", "Convolution", "Linear", "GroupedMm")


def _next_edges(node: Any) -> Iterator[tuple[int, Edge]]:
    return ((i, edge) for i, edge in enumerate(node.next_functions) if edge[0] is not None)


def _signed(number: int) -> int:
    """A node gives a negative number that it has saved as an unsigned one."""
    return number - 2**64 if number >= 2**63 else number


def ends_in_log_softmax(edge: Edge) -> bool:
    node = edge[0]
    while node.name().startswith(_RESHAPING):
        node = node.next_functions[0][0]
    return bool(node.name() == "LogSoftmaxBackward0")


def _is_a_square(node: Any) -> bool:
    """Or a sum or a mean of squares."""
    while node is not None and node.name().startswith(_SUMMING):
        node = node.next_functions[0][0]
    return node is not None and node.name() == "PowBackward0"


class Graph:
    """Make it before backward runs, and read the gradients afterwards."""

    def __init__(self, stack: ExitStack, roots: Sequence[Any], gradients: Sequence[Any]) -> None:
        #: By pass and output: the gradient that came from outside that pass.
        self.cotangents: dict[Pass, dict[str, Any]] = {}
        #: Parameters that the loss reaches other than through a pass of a module that holds them.
        self.leaked: set[Any] = set()
        self.product_dtype = torch.float32  # the narrowest that a matrix product gave
        self.narrow_softmax = False  # whether a log-softmax ran in 16 bits
        self.narrow_loss = False  # or any arithmetic outside the passes
        self.log_sigmoid_inputs: list[Any] = []
        self.value = sum(
            float((whole(a).detach().double() * whole(b)).sum())
            for a, b in zip(roots, gradients, strict=True)
        )

        self._stack = stack
        self._roots = [edge_of(each) for each in roots]
        self._outputs: dict[tuple[Pass, str], Edge] = {}
        self._log_softmaxes: dict[Pass, list[Any]] = {}
        self._totals: dict[Edge, Any] = {}
        self._walk(gradients)

    def output_edge(self, current: Pass, key: str | None) -> Edge | None:
        """Where all gradient of that output flows, from the pass's own loss too."""
        return self._outputs.get((current, key or "")) if key is not None else None

    def inner_log_softmax(self, current: Pass) -> tuple[Edge, Any, int] | None:
        """Of a model that returns its loss alone: the log-softmax's input, result and dimension."""
        nodes = self._log_softmaxes.get(current, [])
        if len(nodes) != 1:
            return None
        node = nodes[0]
        return node.next_functions[0], node._saved_result.detach(), _signed(node._saved_dim)

    def _nodes_before(self, edges: Sequence[Edge]) -> Iterator[Any]:
        seen, waiting = set(edges), list(self._roots)
        while waiting:
            edge = waiting.pop()
            if edge not in seen:
                seen.add(edge)
                yield edge[0]
                waiting += [each for _, each in _next_edges(edge[0])]

    def passes_only_through(self, edges: Sequence[Edge]) -> bool:
        """Whether the loss depends on no parameter once these tensors are held fixed."""
        return not any(hasattr(node, "variable") for node in self._nodes_before(edges))

    def nll_targets_before(self, edges: Sequence[Edge]) -> list[Any]:
        """Those that PyTorch's own cross-entropy was given, with -100 where they are ignored."""
        nodes = [each for each in self._nodes_before(edges) if each.name().startswith("NllLoss")]
        return [
            whole(each._saved_target)
            .cpu()
            .masked_fill(whole(each._saved_target).cpu() == _signed(each._saved_ignore_index), -100)
            for each in nodes
        ]

    def factors_before(self, edges: Sequence[Edge]) -> list[tuple[float, bool]]:
        """The numbers by which the loss multiplies, each with whether it multiplies a square."""
        factors = []
        for node in self._nodes_before(edges):
            inputs = [edge for _, edge in _next_edges(node)]
            if node.name() not in ("MulBackward0", "MulBackward1") or len(inputs) != 1:
                continue
            factor = node._saved_self if node.next_functions[0][0] is None else node._saved_other
            if not torch.is_tensor(factor) or factor.numel() == 1:
                factors.append((float(factor), _is_a_square(inputs[0][0])))
        return factors

    def rounds_before(self, edges: Sequence[Edge]) -> bool:
        """Whether the loss's own code may round a factor of its gradient to 16 bits."""
        for node in self._nodes_before(edges):
            name = node.name()
            operands = [*getattr(node, "_input_metadata", ())] * (not name.startswith(_MOVING))
            if name.startswith(("DivBackward", "MulBackward")):
                operands += filter(
                    torch.is_tensor,
                    (getattr(node, f"_saved_{each}", None) for each in ("self", "other")),
                )
            if hasattr(node, "_forward_cls") and "BackwardFunction" not in name:
                return True
            if "Compiled" in name or any(each.dtype in models.NARROW for each in operands):
                return True
        return False

    def adds_narrowly_before(self, edges: Sequence[Edge]) -> bool:
        """Whether a 16-bit tensor has two uses, so that its gradient is rounded twice."""
        uses = Counter(
            edge
            for node in set(self._nodes_before(edges))
            if not node.name().startswith(("Slice", "Select"))  # their parts lie apart
            for _, edge in _next_edges(node)
        )
        return any(
            count > 1 and each.dtype in models.NARROW
            for (node, _), count in uses.items()
            for each in getattr(node, "_input_metadata", ())
        )

    def squares_before(self, edges: Sequence[Edge]) -> bool:
        """Whether the loss has a term such as z-loss."""
        return any(
            each.name() == "PowBackward0"
            or (each.name() == "MulBackward0" and len([*_next_edges(each)]) == 2)
            for each in self._nodes_before(edges)
        )

    def watch_total(self, edge: Edge) -> Callable[[], Any]:
        """Gives the whole gradient of that tensor after backward, or None if it got none."""

        def keep(gradients: Sequence[Any]) -> None:
            self._totals[edge] = gradients[edge[1]]

        self._stack.callback(edge[0].register_prehook(keep).remove)
        return partial(self._totals.get, edge)

    def _add(self, current: Pass, key: str, gradient: Any) -> None:
        if gradient is not None:
            known = self.cotangents[current]
            known[key] = known[key] + gradient.detach() if key in known else gradient.detach()

    def _collect(
        self, current: Pass, key: str, index: int, gradients: Sequence[Any], _: Any
    ) -> None:
        self._add(current, key, gradients[index])

    def _enter(self, edge: Edge, inside: Pass | None) -> tuple[Pass | None, str | None]:
        """The pass that an edge leads into, and the output's key if it comes from outside that."""
        if inside is not None and edge in inside.inputs:
            inside = None
        marks = marks_of(edge)
        for current, key in marks:
            self._outputs[current, key] = through_copies(edge)
        if not marks or any(current is inside for current, _ in marks):
            return inside, None
        self.cotangents.setdefault(marks[0][0], {})
        return marks[0]

    def _walk(self, gradients: Sequence[Any]) -> None:
        waiting: list[tuple[Any, Pass | None]] = []
        for edge, gradient in zip(self._roots, gradients, strict=True):
            inside, key = self._enter(edge, None)
            if inside is not None and key is not None:
                self._add(inside, key, gradient)
            waiting.append((edge[0], inside))
        seen, hooked = set(), set()
        parameters: dict[Pass, set[Any]] = {}
        while waiting:
            node, inside = item = waiting.pop()
            if item in seen:
                continue
            seen.add(item)
            self._inspect(node, inside)
            if hasattr(node, "variable") and isinstance(node.variable, torch.nn.Parameter):
                if inside is not None and inside not in parameters:
                    parameters[inside] = set(inside.module.parameters())
                if inside is None or node.variable not in parameters[inside]:
                    self.leaked.add(node.variable)
            for index, edge in _next_edges(node):
                entered, key = self._enter(edge, inside)
                if entered is not None and key is not None and (node, index) not in hooked:
                    hooked.add((node, index))
                    hook = node.register_hook(partial(self._collect, entered, key, index))
                    self._stack.callback(hook.remove)
                waiting.append((edge[0], entered))

    def _inspect(self, node: Any, inside: Pass | None) -> None:
        name = node.name()
        if inside is None and not name.startswith(_MOVING):
            results = getattr(node, "_input_metadata", ())
            self.narrow_loss |= any(each.dtype in models.NARROW for each in results)
        if name == "LogSigmoidBackward0" and inside is None:
            self.log_sigmoid_inputs.append(node._saved_self.detach().double().flatten().cpu())
        elif name == "LogSoftmaxBackward0":
            self.narrow_softmax |= node._input_metadata[0].dtype in models.NARROW
            if inside is not None:
                self._log_softmaxes.setdefault(inside, []).append(node)
        elif name.startswith(_PRODUCTS):
            dtypes = [each.dtype for each in getattr(node, "_input_metadata", ())]
            self.product_dtype = next(
                (each for each in dtypes if each in models.NARROW), self.product_dtype
            )
        elif "Compiled" in name and inside is not None:
            inside.compiled = True
            dtypes = [each.dtype for each in node.saved_tensors if each is not None]
            self.product_dtype = next(
                (each for each in dtypes if each in models.NARROW), self.product_dtype
            )
