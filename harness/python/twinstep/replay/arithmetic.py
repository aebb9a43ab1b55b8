"""Runs code that we did not write in another precision, by stepping in at each operator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from ..support import models
from ..support.causes import cause_of

# What they draw, and how far they advance the generator, depends on the dtype.
_RANDOM = {
    *("rand", "randn", "rand_like", "randn_like", "normal", "normal_", "uniform_", "multinomial"),
    *("bernoulli", "bernoulli_", "exponential_", "poisson", "log_normal_", "cauchy_"),
}
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "_grouped_mm")
# These sum over the tokens in their own dtype, which rounding the result does not imitate.
_NARROW_SUMS = ("embedding_dense_backward", "native_layer_norm_backward")


def _name(func: Any) -> str:
    return str(func.overloadpacket.__name__)


def is_product(func: Any) -> bool:
    return _name(func).startswith(_PRODUCTS) or "attention" in _name(func)


def _is_float(value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.is_floating_point())


def _moves_no_value(func: Any) -> bool:
    return bool(func.is_view or torch.Tag.inplace_view in func.tags or "c10d" in func.namespace)


def _written(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The floating-point tensors that the operator writes to."""
    targets = [
        args[number] if number < len(args) else kwargs.get(each.name)
        for number, each in enumerate(func._schema.arguments)
        if each.alias_info is not None and each.alias_info.is_write
    ]
    return list(filter(_is_float, tree_leaves(targets)))


def _call_in(dtype: Any, func: Any, args: Any, kwargs: Any, requests_too: bool) -> Any:
    """With all operands in `dtype`. A tensor that is written to stays the one that it was."""
    stand_ins: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        if _is_float(value):
            return stand_ins.setdefault(id(value), value.to(dtype))
        requested = isinstance(value, torch.dtype) and value.is_floating_point
        return dtype if requested and requests_too else value

    result = func(*tree_map(convert, args), **tree_map(convert, kwargs))
    targets = {id(stand_ins[id(each)]): each for each in _written(func, args, kwargs)}
    for each in targets.values():
        if each.dtype != dtype:
            each.copy_(stand_ins[id(each)])

    def widen(value: Any) -> Any:
        if id(value) in targets:
            return targets[id(value)]
        return value.double() if _is_float(value) else value

    return tree_map(widen, result)


class Mode(TorchDispatchMode):  # type: ignore[misc]
    """One that can stand aside while it is on the stack."""

    aside = False

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        earlier, self.aside = self.aside, True
        try:
            yield
        finally:
            self.aside = earlier

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **kwargs) if self.aside else self.call(func, args, kwargs)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class RealDouble(Mode):
    """Computes all in fp64. `.double()` does not: norms, softmax and losses call `.float()`."""

    def __init__(self, on_failure: Callable[[str], None] = lambda _: None) -> None:
        """`on_failure` is told of an operator that raises, before the error goes on its way."""
        super().__init__()
        self._on_failure = on_failure

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is torch.ops.aten.lift_fresh.default and _is_float(args[0]):  # torch.tensor(...)
            return args[0].double()
        try:
            if func is torch.ops.aten.view.dtype and args[0].dtype == torch.float64:
                raise TypeError("it reads the bits of a number")
            if _moves_no_value(func):
                return func(*args, **kwargs)
            if _name(func) in _RANDOM:
                return _call_in(torch.float32, func, args, kwargs, requests_too=False)
            return _call_in(torch.float64, func, args, kwargs, requests_too=True)
        except Exception as error:
            self._on_failure(f"{func._schema.name} ({cause_of(error)})")
            raise


def rounded(tensor: Any, bits: int) -> Any:
    """To that many significant bits, within its own format's range."""
    if tensor.element_size() < 4 or tensor.layout != torch.strided:
        return tensor
    fraction, exponent = tensor.frexp()
    result = ((fraction * 2**bits).round() / 2**bits).ldexp(exponent).to(tensor.dtype)
    return result.where(result.isfinite(), tensor)


class Rounding(Mode):
    """Gives fp32 code the errors of a narrower format. The dtypes stay, so any code still runs.

    Only what follows from a parameter is rounded: positions, masks and data are left alone, as
    mixed-precision code leaves them.
    """

    def __init__(self, bits_for: Callable[[Any], int | None]) -> None:
        """`bits_for(operator)` is the precision of its operands and results now, if it is lower."""
        super().__init__()
        self._bits_for = bits_for

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        operands = list(filter(_is_float, tree_leaves((args, kwargs))))
        if _moves_no_value(func) or not any(map(_follows_from_parameters, operands)):
            return func(*args, **kwargs)
        bits, written = self._bits_for(func), _written(func, args, kwargs)
        if bits is not None and _name(func) in _NARROW_SUMS:
            narrow = models.NARROW[0] if bits == 8 else operands[0].dtype
            wide = _call_in(narrow, func, args, kwargs, requests_too=False)
            result = tree_map(lambda x: x.to(operands[0].dtype) if _is_float(x) else x, wide)
        elif bits is not None and is_product(func) and not written:
            result = func(
                *tree_map(lambda x: rounded(x, bits) if _is_float(x) else x, args), **kwargs
            )
        else:
            result = func(*args, **kwargs)
        results = list(filter(_is_float, tree_leaves(result)))
        for each in written or results:
            if each.layout == torch.strided:
                each.untyped_storage().follows_from_parameters = True
        # Further results are statistics, which kernels keep wide; or else gradients.
        for each in written or (results if "backward" in _name(func) else results[:1]):
            if bits is not None and not _is_weight(each):
                each.copy_(rounded(each, bits))
        return result


def mark_as_weight(tensor: Any) -> None:
    """An update of it is rounded by the judge, which knows how the subject stores it."""
    tensor.untyped_storage().is_weight = True


def _is_weight(tensor: Any) -> bool:
    return tensor.layout != torch.strided or hasattr(tensor.untyped_storage(), "is_weight")


def _follows_from_parameters(tensor: Any) -> bool:
    if tensor.layout != torch.strided:
        return True
    if isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter):
        return True
    return _is_weight(tensor) or hasattr(tensor.untyped_storage(), "follows_from_parameters")


class NarrowProducts(Mode):
    """Changes nothing, and notes whether a matrix product ran in 16 bits."""

    seen = False

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        self.seen |= is_product(func) and args[0].dtype in models.NARROW
        return func(*args, **kwargs)
