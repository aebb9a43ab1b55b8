"""A loss is given another kind of input than PyTorch documents, such as probabilities for logits.

https://github.com/bowang-lab/Transformer-GCN-QA/pull/32
"""

from collections.abc import Iterator

import torch
from torch.autograd.graph import Node

from ...capture.graph import Graph, operator_before
from ...capture.nodes import inputs_of, saved
from ...trace.findings import Mistake

_SQUASHED = {"SoftmaxBackward0": "a softmax", "SigmoidBackward0": "a sigmoid"}
#: By node: the loss, and what it wants.
_WANTS = {
    "LogSoftmaxBackward0": ("cross_entropy or log_softmax", "logits"),
    "BinaryCrossEntropyWithLogitsBackward0": ("binary_cross_entropy_with_logits", "logits"),
    "NllLossBackward0": ("nll_loss", "log-probabilities"),
    "NllLoss2DBackward0": ("nll_loss", "log-probabilities"),
}


def _is_a_distribution(tensor: torch.Tensor | None) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.dim() < 2 or not (tensor >= 0).all():
        return False
    return bool(((tensor.float().sum(-1) - 1).abs() < 0.02).all())


def _about(node: Node) -> Iterator[str]:
    name, inputs = node.name(), inputs_of(node)
    if name in _WANTS and (given := _SQUASHED.get(operator_before(inputs[0]))):
        yield f"{_WANTS[name][0]} wants {_WANTS[name][1]}, and is given {given}'s probabilities"
    if name.startswith("BinaryCrossEntropy") and (targets := saved(node, "target")) is not None:
        least, most = float(targets.min()), float(targets.max())
        if least < -1e-3 or most > 1 + 1e-3:
            yield "binary_cross_entropy wants targets from 0 to 1, and is given others"
    # kl_div is made of plain operators: t log t - t * input.
    if name == "SubBackward0" and (product := node.next_functions[1][0]) is not None:
        operands = inputs_of(product) if product.name() == "MulBackward0" else []
        is_of_softmax = len(operands) == 1 and operator_before(operands[0]) == "SoftmaxBackward0"
        if is_of_softmax and any(_is_a_distribution(saved(product, e)) for e in ("self", "other")):
            yield "kl_div wants log-probabilities, and is given a softmax's probabilities"


def wrong_loss_inputs(graph: Graph) -> Iterator[Mistake]:
    """Before backward."""
    for node, _ in graph.nodes:
        yield from (Mistake("wrong-loss-input", each) for each in _about(node))
