"""A twin without its matrices. Each layer that Twinstep defines gives NaN there, and the subject's
result takes its place. So code that does without such a layer shows, and is not blamed."""

import math
from collections.abc import Mapping
from functools import partial

import torch

from ...capture.sampling.layers import Kind, kind_of


def without_matrices(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those that are on the meta device become a single NaN."""
    return {
        name: torch.full([1] * each.dim(), math.nan, dtype=each.dtype) if each.is_meta else each
        for name, each in weights.items()
    }


def hollow_out(twin: torch.nn.Module, kinds: Mapping[str, Kind]) -> None:
    """`kinds` are the subject's, by path."""
    for path, kind in kinds.items():
        module = twin.get_submodule(path)
        if kind_of(module) != kind:
            raise RuntimeError(f"{path} is another kind of layer than the library's")
        if kind.name == "dropout":
            module.forward = partial(torch.full_like, fill_value=math.nan)
        else:
            width = module.weight.shape[0 if kind.name == "linear" else 1]
            module.forward = partial(_nothing, module, width)


def _nothing(module: torch.nn.Module, width: int, x: torch.Tensor) -> torch.Tensor:
    dtype = module.weight.dtype
    if not x.is_floating_point():
        return torch.full((*x.shape, width), math.nan, dtype=dtype)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else dtype
    return torch.full((*x.shape[:-1], width), math.nan, dtype=dtype)
