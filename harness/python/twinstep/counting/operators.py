"""The multiply-adds of each operator that is a matrix product, a convolution or attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch._ops import OperatorBase

# Where the two factors stand among the arguments.
_FACTORS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm", "_scaled_mm", "_grouped_mm"), 0),
    **dict.fromkeys(("addmm", "addmm_", "addbmm", "baddbmm", "baddbmm_", "addmv"), 1),
}
_WITHOUT_PRODUCTS = ("aten", "prim", "prims", "profiler", "fsdp", "c10d", "_c10d", "_dtensor")


@dataclass(frozen=True)
class Cost:
    multiply_adds: int
    operands: Sequence[torch.Tensor]  # backward repeats the product for each that needs a gradient
    inner: int = 0  # of a matrix product [rows, inner] x [inner, width]
    width: int = 0


@dataclass(frozen=True)
class FusedAttention:
    multiply_adds: int  # on all pairs of a query and a key
    queries: int
    keys: int
    is_causal: bool
    mask: torch.Tensor | None


def name_of(operator: OperatorBase) -> str:
    return str(operator.__name__).partition(".")[0]


def cost_of(operator: OperatorBase, args: Sequence[object], result: object) -> Cost | None:
    name, tensors = name_of(operator), cast(Sequence[torch.Tensor], args)
    if name in _FACTORS:
        left, right = tensors[_FACTORS[name] :][:2]
        width = right.shape[-1] if right.dim() > 1 else 1
        return Cost(left.numel() * width, (left, right), left.shape[-1], width)
    # A filter is applied once for each output element, or each input element if it is transposed.
    if name == "convolution":
        given, weight = tensors[:2]
        places = given if args[6] else cast(torch.Tensor, result)
        return Cost(places.numel() * weight.shape[1:].numel(), (given, weight))
    if name == "convolution_backward":
        places = tensors[1] if args[7] else tensors[0]
        gradients = sum(cast(Sequence[bool], args[10])[:2])
        return Cost(gradients * places.numel() * tensors[2].shape[1:].numel(), ())
    if name.startswith("mkldnn_rnn_layer"):
        once = tensors[0].shape[:-1].numel() * (tensors[1].numel() + tensors[2].numel())
        return Cost(once * (2 if name.endswith("backward") else 1), tensors[:2])
    return None


def attention_of(
    operator: OperatorBase, args: Sequence[object], kwargs: dict[str, object]
) -> FusedAttention | None:
    """Backward counts as twice the forward, whatever the kernel computes again."""
    name = name_of(operator)
    if name.startswith("flex_attention"):
        given = dict(zip(("query", "key", "value"), args, strict=False)) | {"is_causal": True}
    elif name.startswith("_scaled_dot_product_"):
        names = (each.name for each in operator._schema.arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
    else:
        return None
    query, key, value = (cast(torch.Tensor, given[each]) for each in ("query", "key", "value"))
    once = query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    return FusedAttention(
        once * (2 if "backward" in name else 1),
        query.shape[-2],
        key.shape[-2],
        bool(given.get("is_causal")),
        cast(torch.Tensor | None, given.get("attn_mask", given.get("attn_bias"))),
    )


def may_hide_products(operator: OperatorBase) -> bool:
    """For one that neither function above knows."""
    name = name_of(operator)
    is_known = str(operator.namespace).startswith(_WITHOUT_PRODUCTS)
    return not is_known or any(each in name for each in ("rnn", "attention", "trilinear"))
