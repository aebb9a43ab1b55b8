"""Runs code that we did not write in another precision, by stepping in at each operator."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from ..support import models
from ..support.causes import cause_of
from ..support.operators import (
    Arguments,
    Keywords,
    Mode,
    is_float,
    moves_no_value,
    name_of,
    written_by,
)

# What they draw, and how far they advance the generator, depends on the dtype.
_RANDOM = {
    *("rand", "randn", "rand_like", "randn_like", "normal", "normal_", "uniform_", "multinomial"),
    *("bernoulli", "bernoulli_", "exponential_", "poisson", "log_normal_", "cauchy_"),
}
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "_grouped_mm")
# These sum over the tokens in their own dtype, which rounding the result does not imitate.
_NARROW_SUMS = ("embedding_dense_backward", "native_layer_norm_backward")
# A GPU's fused optimizers read these arguments as fp32, whatever their dtype.
_FUSED_SCALARS = ("state_steps", "grad_scale", "found_inf", "lr")


def is_product(func: OpOverload) -> bool:
    return name_of(func).startswith(_PRODUCTS) or "attention" in name_of(func)


def _call_in(
    dtype: torch.dtype, func: OpOverload, args: Arguments, kwargs: Keywords, requests_too: bool
) -> object:
    """With all operands in `dtype`. A tensor that is written to stays the one that it was."""
    stand_ins: dict[int, torch.Tensor] = {}
    if name_of(func).startswith("_fused_"):
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        scalars = tree_leaves([(named | dict(kwargs)).get(name) for name in _FUSED_SCALARS])
        stand_ins = {id(each): each.float() for each in filter(is_float, scalars)}

    def convert(value: object) -> object:
        if is_float(value):
            return stand_ins.setdefault(id(value), value.to(dtype))
        requested = isinstance(value, torch.dtype) and value.is_floating_point
        return dtype if requested and requests_too else value

    result = func(*tree_map(convert, args), **tree_map(convert, kwargs))
    targets = {id(stand_ins[id(each)]): each for each in written_by(func, args, kwargs)}
    for each in targets.values():
        if stand_ins[id(each)] is not each:
            each.copy_(stand_ins[id(each)])

    def widen(value: object) -> object:
        if id(value) in targets:
            return targets[id(value)]
        return value.double() if is_float(value) else value

    return tree_map(widen, result)


def _is_for_a_narrow_tensor(dtype: object) -> bool:
    """Whether backward is about to hand a gradient to a tensor of that dtype, which was made before
    the mode began. The input of a gradient penalty may be one."""
    if dtype in (None, torch.float64) or (node := torch._C._current_autograd_node()) is None:
        return False
    edges = ((each, number) for each, number in node.next_functions if each is not None)
    return any(each._input_metadata[number].dtype == dtype for each, number in edges)


class RealDouble(Mode):
    """Computes all in fp64. `.double()` does not: norms, softmax and losses call `.float()`."""

    def __init__(self, on_failure: Callable[[str], None] = lambda _: None) -> None:
        """`on_failure` is told of an operator that raises, before the error goes on its way."""
        super().__init__()
        self._on_failure = on_failure

    def call(self, func: OpOverload, args: Sequence[Any], kwargs: Keywords) -> object:
        if func is torch.ops.aten.lift_fresh.default and is_float(args[0]):  # torch.tensor(...)
            return args[0].double()
        if name_of(func) == "_to_copy" and _is_for_a_narrow_tensor(kwargs.get("dtype")):
            return func(*args, **kwargs)
        try:
            if func is torch.ops.aten.view.dtype and args[0].dtype == torch.float64:
                raise TypeError("it reads the bits of a number")
            if moves_no_value(func):
                return func(*args, **kwargs)
            if name_of(func) in _RANDOM:
                return _call_in(torch.float32, func, args, kwargs, requests_too=False)
            return _call_in(torch.float64, func, args, kwargs, requests_too=True)
        except Exception as error:
            self._on_failure(f"{func._schema.name} ({cause_of(error)})")
            raise


def rounded(tensor: torch.Tensor, bits: int) -> torch.Tensor:
    """To that many significant bits, within its own format's range."""
    if tensor.element_size() < 4 or tensor.layout != torch.strided:
        return tensor
    fraction, exponent = tensor.frexp()
    result = ((fraction * 2**bits).round() / 2**bits).ldexp(exponent).to(tensor.dtype)
    return result.where(result.isfinite(), tensor)


def _rounded_operand(func: OpOverload, bits: int, operand: object) -> object:
    if not is_float(operand):
        return operand
    if "attention" not in name_of(func) or type(operand) is not torch.Tensor or not operand.numel():
        return rounded(operand, bits)
    # A GPU's attention demands the strides that PyTorch has padded a mask to.
    shape, strides = operand.shape, operand.stride()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return rounded(operand.as_strided([extent], [1]), bits).as_strided(shape, strides)


def _summed_narrowly(
    func: OpOverload, bits: int, gradient: torch.Tensor, rest: Arguments, kwargs: Keywords
) -> object:
    """It is linear in `gradient`, which a power of two keeps within fp16's range."""
    largest = float(gradient.abs().max()) if gradient.numel() else 0
    scale = 2.0 ** math.frexp(largest)[1]
    narrow = torch.bfloat16 if bits == 8 else torch.float16
    wide = _call_in(narrow, func, (gradient.double() / scale, *rest), kwargs, requests_too=False)
    return tree_map(lambda x: (x * scale).to(gradient.dtype) if is_float(x) else x, wide)


class Rounding(Mode):
    """Gives fp32 code the errors of a narrower format. The dtypes stay, so any code still runs.

    Only what follows from a parameter is rounded: positions, masks and data are left alone, as
    mixed-precision code leaves them.
    """

    def __init__(self, bits_for: Callable[[OpOverload], int | None]) -> None:
        """`bits_for(operator)` is the precision of its operands and results now, if it is lower."""
        super().__init__()
        self._bits_for = bits_for

    def call(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        operands = list(filter(is_float, tree_leaves((args, kwargs))))
        if moves_no_value(func) or not any(map(_follows_from_parameters, operands)):
            return func(*args, **kwargs)
        bits, written = self._bits_for(func), written_by(func, args, kwargs)
        weights = [(each, each.clone()) for each in written if bits and _is_whole_weight(each)]
        if bits is not None and name_of(func) in _NARROW_SUMS:
            result = _summed_narrowly(func, bits, operands[0], args[1:], kwargs)
        elif bits is not None and is_product(func) and not written:
            result = func(*tree_map(partial(_rounded_operand, func, bits), args), **kwargs)
        else:
            result = func(*args, **kwargs)
        results = list(filter(is_float, tree_leaves(result)))
        for each in written or results:
            if each.layout == torch.strided:
                each.untyped_storage().follows_from_parameters = True
        # Further results are statistics, which kernels keep wide; or else gradients.
        for each in written or (results if "backward" in name_of(func) else results[:1]):
            if bits is not None and not is_weight(each):
                each.copy_(rounded(each, bits))
        for each, before in weights:
            _follow_write(each, before, bits or 0)
        return result


def mark_as_weight(tensor: torch.Tensor) -> None:
    """An update of it is rounded by the judge, which knows how the subject stores it."""
    storage = tensor.untyped_storage()
    storage.is_weight, storage.stored, storage.excess = True, None, None


def _follow_write(weights: torch.Tensor, before: torch.Tensor, bits: int) -> None:
    storage = weights.untyped_storage()
    earlier = before.flatten() if storage.stored is None else storage.stored
    storage.stored = rounded(earlier + (weights - before).flatten(), bits)
    storage.excess = storage.stored - rounded(weights, bits).flatten()


def excess_rounding(weights: torch.Tensor) -> torch.Tensor | float:
    """What rounding them after each write since their mark adds to rounding them once. NAdam writes
    twice, and its smaller part may round away."""
    excess = getattr(weights.untyped_storage(), "excess", None)
    return 0 if excess is None or not _is_whole_weight(weights) else excess.view(weights.shape)


def _is_whole_weight(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or not is_weight(tensor) or not tensor.is_contiguous():
        return False
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes())


def is_weight(tensor: torch.Tensor) -> bool:
    return tensor.layout != torch.strided or hasattr(tensor.untyped_storage(), "is_weight")


def _follows_from_parameters(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided:
        return True
    if isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter):
        return True
    return is_weight(tensor) or hasattr(tensor.untyped_storage(), "follows_from_parameters")


class NarrowProducts(Mode):
    """Changes nothing, and notes whether a matrix product ran in 16 bits."""

    seen = False

    def call(self, func: OpOverload, args: Sequence[Any], kwargs: Keywords) -> object:
        self.seen |= is_product(func) and args[0].dtype in models.NARROW
        return func(*args, **kwargs)
