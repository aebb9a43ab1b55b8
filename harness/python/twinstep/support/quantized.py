"""Linear layers that keep their weights in 4 bits (bitsandbytes), or multiply in 8 (torchao).

A 4-bit weight means what it dequantizes to. Rounding the operands of a product is noise.
"""

from typing import Any, NamedTuple

import torch


class Operands(NamedTuple):
    """The formats that a layer rounds to before its products."""

    forward: torch.dtype  # of its input and its weight
    backward: torch.dtype  # of its output's gradient

    @property
    def in_8_bits(self) -> bool:
        return bool(self.forward.itemsize == 1)


def is_4_bit(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "quant_state", None) is not None


def operands_of(module: torch.nn.Module) -> Operands | None:
    """None for any other module."""
    if not isinstance(module, torch.nn.Linear):
        return None
    if is_4_bit(weight := module._parameters.get("weight")):
        dtype = module.compute_dtype or weight.quant_state.dtype
        return Operands(dtype, dtype)
    config = vars(module).get("config")
    if not hasattr(config, "cast_config_grad_output"):
        return None
    casts = (config.cast_config_input, config.cast_config_grad_output)
    return Operands(*(each.target_dtype for each in casts))


def operands_by_path(model: torch.nn.Module) -> dict[str, Operands]:
    return {path: found for path, each in model.named_modules() if (found := operands_of(each))}


def dequantized(parameter: torch.Tensor) -> torch.Tensor:
    if not is_4_bit(parameter):
        return parameter
    from bitsandbytes.functional import dequantize_4bit

    state = parameter.quant_state
    return dequantize_4bit(parameter.data, state).reshape(state.shape)


def without_values(parameter: torch.Tensor) -> torch.Tensor:
    """On the meta device, with the shape and the dtype of what it means."""
    like = parameter.quant_state if is_4_bit(parameter) else parameter
    return torch.empty(tuple(like.shape), dtype=like.dtype, device="meta")


def plain_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """By every name of each."""
    named = model.named_parameters(remove_duplicate=False)
    return {name: dequantized(each) for name, each in named}


def rounded_to(
    tensor: torch.Tensor, dtype: torch.dtype, largest: torch.Tensor | None = None
) -> torch.Tensor:
    """In its own dtype. In 8 bits, the `largest` of its whole is scaled to the format's."""
    if dtype.itemsize > 1:
        return tensor.to(dtype).to(tensor.dtype)
    largest = tensor.abs().max() if largest is None else largest
    scale = torch.finfo(dtype).max / largest.to(tensor.device, torch.float32).clamp_min(1e-12)
    return ((tensor.float() * scale).to(dtype).float() / scale).to(tensor.dtype)


class _Rounded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, value: torch.dtype, gradient: torch.dtype
    ) -> torch.Tensor:
        context.dtype = gradient
        return rounded_to(x, value).clone()

    @staticmethod
    def backward(context: Any, d: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return rounded_to(d, context.dtype), None, None


def plain_linear(
    module: torch.nn.Module, operands: Operands | None, x: torch.Tensor
) -> torch.Tensor:
    """The forward pass of a layer that has been given plain weights. Without `operands`, exact."""
    weight, bias = module.weight, module.bias
    if operands is None:
        return torch.nn.functional.linear(x, weight, bias)
    dtype = operands.forward
    if not operands.in_8_bits:
        bias = None if bias is None else bias.to(dtype)
        return torch.nn.functional.linear(x.to(dtype), weight.to(dtype), bias).to(x.dtype)
    y = torch.nn.functional.linear(*(_Rounded.apply(e, dtype, e.dtype) for e in (x, weight)))
    y = _Rounded.apply(y, y.dtype, operands.backward)
    return y if bias is None else y + bias.to(y.dtype)
