"""Reads the graph of one backward pass: which outputs the loss uses, and their gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import torch
from torch.autograd.graph import Node

from ..support import models
from .layouts.fsdp2 import sharded_in
from .layouts.parts import whole
from .nodes import Edge, edge_of, inputs_of, leaf_behind, result_of, saved, signed
from .passes import Pass, marks_of, through_copies

Key = TypeVar("Key")
Keep = Callable[[torch.Tensor], torch.Tensor]

_RESHAPING = ("View", "UnsafeView", "Reshape", "Transpose", "Permute", "Clone", "ToCopy")
_MOVING = (*_RESHAPING, "Slice", "Select", "Index", "Cat", "Split", "Alias", "Squeeze", "Unsqueeze")
_SUMMING = ("Mean", "Sum", "Div", "ToCopy", "Index", "View", "Masked")
_NORMALISING = ("LogSoftmax", "Softmax", "Logsumexp")
_PICKING = ("LogSoftmax", "Gather", "Neg")
_PRODUCTS = ("Mm", "Addmm", "Bmm", "Baddbmm", "Convolution", "Linear", "GroupedMm")


def _past(node: Node, names: tuple[str, ...]) -> str:
    """The name of the first operator before it that is none of those."""
    while node.name().startswith(names) and inputs_of(node):
        node = inputs_of(node)[0][0]
    return str(node.name())


def operator_before(edge: Edge) -> str:
    """The node of the last one that did more than move values."""
    return _past(edge[0], _MOVING)


def ends_in_log_softmax(edge: Edge) -> bool:
    return _past(edge[0], _RESHAPING) == "LogSoftmaxBackward0"


def _narrow_result(node: Node) -> torch.dtype | None:
    dtypes = (each.dtype for each in getattr(node, "_input_metadata", ()))
    return next((each for each in dtypes if each in models.NARROW), None)


def _add(
    totals: dict[Key, torch.Tensor],
    key: Key,
    gradient: torch.Tensor | None,
    keep: Keep = torch.clone,
) -> None:
    """A copy, since the next kernel may write over it."""
    if gradient is not None:
        gradient = keep(gradient.detach().to_dense())
        totals[key] = totals[key] + gradient if key in totals else gradient


def _keep_for(current: Pass) -> Keep:
    """Of a large gradient, a pass that is not replayed needs only that there was one."""
    is_replayed = not current.sampled or current.repeated
    return lambda each: each.clone() if is_replayed or each.dim() < 3 else each.new_zeros(0)


class Graph:
    """Make it before backward runs, and read the gradients afterwards."""

    def __init__(
        self, stack: ExitStack, roots: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]
    ) -> None:
        #: By pass and output: the gradient that came from outside that pass.
        self.cotangents: dict[Pass, dict[str, torch.Tensor]] = {}
        #: By leaf: the gradient that the loss's own code gave it, as a penalty on weights does.
        self.direct: dict[torch.Tensor, torch.Tensor] = {}
        #: The leaves whose gradient is neither that nor a pass's, such as a compiled function's.
        self.hidden: set[torch.Tensor] = set()
        self.leaves: dict[torch.Tensor, None] = {}
        self.nodes: list[tuple[Node, Pass | None]] = []  # each with the pass that made it
        self.product_dtype = torch.float32  # the narrowest that a matrix product gave
        self.narrow_softmax = False  # whether a log-softmax ran in 16 bits
        self.narrow_loss = False  # or any arithmetic outside the passes
        self.narrow_norm = False  # or a layer norm, whose backward on a CPU also sums in them
        self.log_sigmoid_inputs: list[torch.Tensor] = []
        self.value = sum(
            float((whole(a).detach().double() * whole(b)).sum())
            for a, b in zip(roots, gradients, strict=True)
        )
        self.roots = [edge_of(each) for each in roots]

        self._stack = stack
        self._outputs: dict[tuple[Pass, str], Edge] = {}
        self._log_softmaxes: dict[Pass, list[Node]] = {}
        self._totals: dict[Edge, torch.Tensor] = {}
        self._walk(gradients)

    def reaches_parameters(self) -> bool:
        return bool(self.cotangents) or any(
            isinstance(each, torch.nn.Parameter) for each in self.leaves
        )

    def output_edge(self, current: Pass, key: str | None) -> Edge | None:
        """Where all gradient of that output flows, from the pass's own loss too."""
        return self._outputs.get((current, key or "")) if key is not None else None

    def inner_log_softmax(self, current: Pass) -> tuple[Edge, torch.Tensor, int] | None:
        """Of a model that returns its loss alone: the log-softmax's input, result and dimension."""
        nodes = self._log_softmaxes.get(current, [])
        if len(nodes) != 1 or (result := saved(nodes[0], "result")) is None:
            return None
        return nodes[0].next_functions[0], result.detach(), signed(nodes[0]._saved_dim)

    def _nodes_before(self, edges: Sequence[Edge]) -> Iterator[Node]:
        seen, waiting = set(edges), list(self.roots)
        while waiting:
            edge = waiting.pop()
            if edge not in seen:
                seen.add(edge)
                yield edge[0]
                waiting += inputs_of(edge[0])

    def passes_only_through(self, edges: Sequence[Edge]) -> bool:
        """Whether the loss depends on no parameter once these tensors are held fixed."""
        return not any(hasattr(node, "variable") for node in self._nodes_before(edges))

    def passes_by(self, edge: Edge) -> bool:
        """Whether that tensor, of the loss's own code, follows from no pass."""
        waiting, seen = [edge], set()
        while waiting:
            if marks_of(edge := waiting.pop()):
                return False
            waiting += [each for each in inputs_of(edge[0]) if each not in seen]
            seen.update(waiting)
        return True

    def temperatures_of(self, logits: Edge) -> set[float]:
        """What those are divided by on each plain way to a softmax of the loss's own code."""
        found = set()
        for node, inside in self.nodes:
            if inside is not None or not node.name().startswith(_NORMALISING):
                continue
            edge, temperature = node.next_functions[0], 1.0
            while through_copies(edge) != logits and len(inputs := inputs_of(edge[0])) == 1:
                name, number = edge[0].name(), saved(edge[0], "other")
                is_number = number is not None and torch.as_tensor(number).numel() == 1
                if name.startswith(("Div", "Mul")) and is_number and number:
                    temperature *= float(number) ** (1 if name.startswith("Div") else -1)
                elif not name.startswith((*_MOVING, "Unbind")):
                    break
                edge = inputs[0]
            if through_copies(edge) == logits:
                found.add(temperature)
        return found

    def factors_before(self, edges: Sequence[Edge]) -> list[tuple[float, bool]]:
        """The numbers by which the loss multiplies, each with whether it multiplies a square."""
        factors = []
        for node in self._nodes_before(edges):
            inputs = inputs_of(node)
            if node.name() not in ("MulBackward0", "MulBackward1") or len(inputs) != 1:
                continue
            factor = saved(node, "self" if node.next_functions[0][0] is None else "other")
            if factor is not None and (not torch.is_tensor(factor) or factor.numel() == 1):
                factors.append((float(factor), _past(inputs[0][0], _SUMMING) == "PowBackward0"))
        return factors

    def only_picks_before(self, edges: Sequence[Edge]) -> bool:
        """Whether the loss's operators take a log-softmax, pick from it and add, and no more."""
        nodes = list(self._nodes_before(edges))

        def is_plain(node: Node) -> bool:
            is_scalar = not result_of((node, 0)).shape
            if hasattr(node, "_forward_cls"):  # its forward is unseen, and may be the whole loss
                return not is_scalar or not any(result_of(each).shape for each in inputs_of(node))
            if node.name().startswith("NllLoss"):
                return saved(node, "weight") is None
            return is_scalar or node.name().startswith((*_MOVING, *_PICKING))

        return any(each.name() == "LogSoftmaxBackward0" for each in nodes) and all(
            map(is_plain, nodes)
        )

    def rounds_before(self, edges: Sequence[Edge]) -> bool:
        """Whether the loss's own code may compute in 16 bits, or in a kernel of its own."""
        return any(
            "Compiled" in node.name()
            or (hasattr(node, "_forward_cls") and "BackwardFunction" not in node.name())
            or (not node.name().startswith(_MOVING) and _narrow_result(node))
            for node in self._nodes_before(edges)
        )

    def watch_total(
        self, edge: Edge, keep: Keep = torch.clone
    ) -> Callable[[], torch.Tensor | None]:
        """Gives the whole gradient of that tensor after backward, or None if it got none."""
        hook = edge[0].register_prehook(
            lambda given: _add(self._totals, edge, given[edge[1]], keep)
        )
        self._stack.callback(hook.remove)
        return partial(self._totals.get, edge)

    def _collect(
        self,
        node: Node,
        index: int,
        totals: dict[Key, torch.Tensor],
        key: Key,
        keep: Keep = torch.clone,
    ) -> None:
        hook = node.register_hook(lambda gradients, _: _add(totals, key, gradients[index], keep))
        self._stack.callback(hook.remove)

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

    def _walk(self, gradients: Sequence[torch.Tensor]) -> None:
        waiting: list[tuple[Node, Pass | None]] = []
        for edge, gradient in zip(self.roots, gradients, strict=True):
            inside, key = self._enter(edge, None)
            if inside is not None and key is not None:
                _add(self.cotangents[inside], key, gradient, _keep_for(inside))
            waiting.append((edge[0], inside))
        seen, hooked = set(), set()
        parameters: dict[Pass | None, set[torch.Tensor]] = {None: set()}
        outside: dict[Node, set[torch.Tensor]] = {}  # with the leaves that each feeds directly
        while waiting:
            node, inside = item = waiting.pop()
            if item in seen:
                continue
            seen.add(item)
            self.nodes.append(item)
            self._inspect(node, inside)
            if inside is not None and inside not in parameters:
                parameters[inside] = {*inside.module.parameters()}
                parameters[inside] |= {each.unsharded for each in sharded_in(inside.module)}
            for index, edge in enumerate(node.next_functions):
                if edge[0] is None:
                    continue
                entered, key = self._enter(edge, inside)
                is_new = (node, index) not in hooked
                if entered is not None and key is not None and is_new:
                    hooked.add((node, index))
                    self._collect(node, index, self.cotangents[entered], key, _keep_for(entered))
                leaf = None if key is not None else leaf_behind(edge[0])
                if leaf is None:
                    waiting.append((edge[0], entered))
                    continue
                self.leaves[leaf] = None
                is_own = leaf in parameters[inside]
                if (entered is None) == is_own or (inside is None and "Compiled" in node.name()):
                    self.hidden.add(leaf)
                elif entered is None and is_new:
                    hooked.add((node, index))
                    self._collect(node, index, self.direct, leaf)
                    outside.setdefault(node, set()).update([leaf] * (inside is None))
        # The loss has reached into a pass past its outputs, so the two gradients mix there.
        for node, inside in seen:
            self.hidden |= outside.get(node, set()) if inside is not None else set()

    def _inspect(self, node: Node, inside: Pass | None) -> None:
        name, narrow = node.name(), _narrow_result(node)
        self.narrow_loss |= bool(narrow and inside is None and not name.startswith(_MOVING))
        if name == "LogSigmoidBackward0" and inside is None:
            if (given := saved(node, "self")) is not None:
                self.log_sigmoid_inputs.append(given.detach().double().flatten().cpu())
        elif name == "LogSoftmaxBackward0":
            self.narrow_softmax |= result_of((node, 0)).dtype in models.NARROW
            if inside is not None:
                self._log_softmaxes.setdefault(inside, []).append(node)
        elif name == "NativeLayerNormBackward0":
            self.narrow_norm |= bool(narrow)
        elif name.startswith(_PRODUCTS):
            self.product_dtype = narrow or self.product_dtype
        elif "Compiled" in name and inside is not None:
            inside.compiled = True
            dtypes = [each.dtype for each in node.saved_tensors if each is not None]
            self.product_dtype = next(
                (each for each in dtypes if each in models.NARROW), self.product_dtype
            )
