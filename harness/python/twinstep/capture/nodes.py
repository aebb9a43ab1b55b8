"""Reads the nodes of an autograd graph."""

from typing import Protocol

import torch
from torch.autograd.graph import Node
from torch.utils._python_dispatch import _disable_current_modes

#: A node, and which of its forward results is meant.
Edge = tuple[Node, int]


class Result(Protocol):
    shape: list[int]
    dtype: torch.dtype


def edge_of(tensor: torch.Tensor) -> Edge:
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def inputs_of(node: Node) -> list[Edge]:
    """Its forward operands that need a gradient."""
    return [edge for edge in node.next_functions if edge[0] is not None]


def result_of(edge: Edge) -> Result:
    result: Result = edge[0]._input_metadata[edge[1]]
    return result


def saved(node: Node, name: str) -> torch.Tensor | None:
    """None too where reading it would make a checkpoint run again."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    value = None if getattr(raw, "unpack_hook", None) else getattr(node, f"_saved_{name}", None)
    if value is None or type(value) is not torch.Tensor or value.dim():
        return value
    with _disable_current_modes():  # which would turn a number of Python back into one
        return value.detach().clone()


def signed(number: int) -> int:
    """A node gives a negative number that it has saved as an unsigned one."""
    return number - 2**64 if number >= 2**63 else number


def leaf_behind(node: Node) -> torch.Tensor | None:
    """Autocast makes one copy of a parameter for all its uses, so that stands for it."""
    if node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return getattr(node, "variable", None)
