"""A batch is broadcast against itself, so that each example meets every other's target or weight.

https://github.com/bayesflow-org/bayesflow/issues/787
"""

from collections.abc import Iterator, Sequence

import torch
from torch.autograd.graph import Node

from ...capture.graph import Graph
from ...capture.nodes import inputs_of, result_of, saved
from ...support import models
from ...trace.findings import Mistake

_BINARY = ("MulBackward0", "DivBackward0", "SubBackward0", "AddBackward0")
_LOSSES = ("MseLoss", "SmoothL1Loss", "HuberLoss")
#: Through which pairs go into one number unread. A mask or a softmax shows that they are meant.
_AVERAGING = (
    "Mean",
    "Sum",
    "Pow",
    "Abs",
    "Neg",
    "ToCopy",
    "Minimum",
    "Maximum",
    *_BINARY,
    *_LOSSES,
)


def _gains_the_batch(operand: Sequence[int], result: Sequence[int], batch: int) -> bool:
    if list(operand[:1]) != [batch] or list(result[:1]) != [batch]:
        return False
    if len(operand) < len(result):
        return True
    return any(own == 1 and both == batch for own, both in zip(operand, result, strict=True))


def _is_a_row_for_each(node: Node, dimensions: int) -> bool:
    """Whether its constant had all the dimensions itself, as a weight for each class has."""
    constants = (saved(node, name) for name in ("self", "other"))
    return any(isinstance(each, torch.Tensor) and each.dim() == dimensions for each in constants)


def broadcast_batches(graph: Graph) -> Iterator[Mistake]:
    """Before backward. Where both operands have a gradient, the pairs are taken as meant."""
    arguments = (one for each in graph.cotangents for _, one in models.tensors_in(each.named))
    batch = next((len(each) for each in arguments if each.dim()), 1)
    outside = {node for node, inside in graph.nodes if inside is None}
    waiting, seen = [(edge[0], "") for edge in graph.roots], set()
    while waiting and batch > 1:
        node, consumer = waiting.pop()
        name, inputs = node.name(), inputs_of(node)
        if node in seen or node not in outside or not inputs:
            continue
        seen.add(node)
        meets = name in _BINARY or (name == "ExpandBackward0" and consumer.startswith(_LOSSES))
        if meets and len(inputs) == 1 and not graph.passes_by(inputs[0]):
            operand, result = result_of(inputs[0]).shape, result_of((node, 0)).shape
            is_meant = len(operand) == len(result) and _is_a_row_for_each(node, len(result))
            if _gains_the_batch(operand, result, batch) and not is_meant:
                yield Mistake(
                    "batch-broadcast",
                    f"the loss broadcasts a tensor of shape {list(operand)} to {list(result)}: the "
                    f"batch of {batch} is broadcast against itself, and every pair is averaged",
                )
        if name.startswith(_AVERAGING):
            waiting += [(edge[0], name) for edge in inputs]
