"""Runs a model whose weights are on the meta device, and so have shapes but no values."""

from collections.abc import Callable, Hashable, Sequence
from typing import cast

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from .operators import name_of
from .tally import tensors_among

_NEEDS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def _mapped(value: object, convert: Callable[[torch.Tensor], object]) -> object:
    if isinstance(value, tuple | list):
        return tuple(_mapped(each, convert) for each in value)
    return convert(value) if isinstance(value, torch.Tensor) else value


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_meta:
        return tensor
    value = int(tensor.is_floating_point())
    return torch.full((), value, dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    """Integers may be indices, which are read from any device."""
    return tensor.to("meta") if tensor.is_floating_point() or tensor.is_complex() else tensor


def _outline(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype


class Weightless(TorchDispatchMode):  # type: ignore[misc]
    """What does not depend on weights is computed, so the model's code can branch on masks and
    positions. Where it asks for integers or truths about the rest, all those numbers count as 1.
    A router then sends every token to the same experts, which costs what any other choice does."""

    def __init__(self) -> None:
        super().__init__()
        # PyTorch works shapes out slowly, and every layer asks for the same ones.
        self._outlines: dict[Hashable, torch.Tensor] = {}

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = dict(kwargs or {})
        has_meta = any(each.is_meta for each in tensors_among([*args, *kwargs.values()]))
        if any(each.name == "device" for each in operator._schema.arguments):
            kwargs["device"] = torch.device("meta" if has_meta else "cpu")
        if not has_meta or operator.is_view:
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0])
        is_index = name_of(operator) == "index"
        if not is_index and any(each in operator.tags for each in _NEEDS_VALUES):
            return self._on_stand_ins(operator, args, kwargs)
        result = self._outline_of(operator, args, kwargs, is_index)
        if all(each.is_floating_point() or each.is_complex() for each in tensors_among(result)):
            return result
        return self._on_stand_ins(operator, args, kwargs)

    def _on_stand_ins(
        self, operator: OpOverload, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        kwargs = {key: _mapped(each, _stand_in) for key, each in kwargs.items()}
        kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
        result = operator(*cast(tuple[object, ...], _mapped(args, _stand_in)), **kwargs)
        return _mapped(result, _on_meta)

    def _outline_of(
        self,
        operator: OpOverload,
        args: Sequence[object],
        kwargs: dict[str, object],
        is_index: bool,
    ) -> object:
        if is_index:  # whose shape may depend on the values of a mask
            return operator(cast(torch.Tensor, args[0]).to("meta"), _mapped(args[1], _stand_in))
        key = operator, _mapped([*args, *kwargs.items()], _outline)
        if (known := self._outlines.get(key)) is not None:
            return torch.empty_strided(
                known.shape, known.stride(), dtype=known.dtype, device="meta"
            )
        given = cast(tuple[object, ...], _mapped(args, lambda each: each.to("meta")))
        result = operator(*given, **kwargs)
        if isinstance(result, torch.Tensor) and name_of(operator) != "_unsafe_view":
            self._outlines[key] = result.detach()
        return result
