"""A twin without its matrices. Each layer that Twinstep defines gives NaN there, and the subject's
result takes its place. So code that does without such a layer shows, and is not blamed."""

import math
from collections.abc import Mapping
from functools import partial

import torch

from ...capture.sampling.kinds import Kind, kind_of
from ...support.quantized import Operands


def without_matrices(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those that are on the meta device become a single NaN."""
    return {
        name: torch.full([1] * each.dim(), math.nan, dtype=each.dtype) if each.is_meta else each
        for name, each in weights.items()
    }


def hollow_out(
    twin: torch.nn.Module, kinds: Mapping[str, Kind], operands: Mapping[str, Operands]
) -> None:
    """`kinds` and `operands` are the subject's, by path."""
    for path, kind in kinds.items():
        module = twin.get_submodule(path)
        if kind_of(module) != kind:
            raise RuntimeError(f"{path} is another kind of layer than the library's")
        if kind.name in ("dropout", "experts"):
            module.forward = _like_its_input
        else:
            width = module.weight.shape[0 if kind.name == "linear" else 1]
            is_4_bit = path in operands and not operands[path].in_8_bits
            module.forward = partial(_nothing, module, width, is_4_bit)


def _like_its_input(*args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
    return torch.full_like([*args, *kwargs.values()][0], math.nan)


def _nothing(
    module: torch.nn.Module, width: int, keeps_dtype: bool, x: torch.Tensor
) -> torch.Tensor:
    dtype = module.weight.dtype
    if not x.is_floating_point():
        return torch.full((*x.shape, width), math.nan, dtype=dtype)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else dtype
    return torch.full((*x.shape[:-1], width), math.nan, dtype=x.dtype if keeps_dtype else dtype)
