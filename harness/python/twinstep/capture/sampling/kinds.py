"""Which modules Twinstep defines itself, since their weights are too large to send to a twin."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from ...support import models


class Kind(NamedTuple):
    """A subject's module and its twin must be of the same."""

    name: Literal["linear", "transposed", "embedding", "dropout", "experts"]
    setting: float = 1


def kind_of(module: torch.nn.Module) -> Kind | None:
    """None unless Twinstep defines its forward pass."""
    own = models.class_of(module)
    is_the_librarys = own.__module__.startswith("transformers.")
    if isinstance(module, torch.nn.Linear):
        plain = own.forward is torch.nn.Linear.forward or not is_the_librarys
        return Kind("linear") if plain else None
    if is_the_librarys and own.__name__ == "Conv1D":
        return Kind("transposed")
    if isinstance(module, torch.nn.Embedding):
        scale = getattr(module, "embed_scale", None)
        plain = (
            own.forward is torch.nn.Embedding.forward or not is_the_librarys or scale is not None
        )
        if plain and module.max_norm is None and not module.scale_grad_by_freq:
            # As 16 bits may have rounded it.
            return Kind("embedding", float(torch.as_tensor(scale or 1).bfloat16()))
    if own is torch.nn.Dropout and module.training and 0 < module.p < 1:
        return Kind("dropout", module.p)
    if hasattr(module, "_apply_gate") and "down_proj" in module._parameters:
        return Kind("experts", _signature_of(gate_of(module)))
    return None


def gate_of(experts: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    """What lies between an expert's two products."""
    name = "_apply_gate" if "gate_up_proj" in experts._parameters else "act_fn"
    gate: Callable[[torch.Tensor], torch.Tensor] = getattr(experts, name)
    return gate


def _signature_of(gate: Callable[[torch.Tensor], torch.Tensor]) -> float:
    """A number that depends on its values and its slopes. The definition of experts uses the
    subject's gate, so that must be the library's."""
    with torch.enable_grad():
        x = (9 * torch.arange(1.0, 65.0, dtype=torch.float64, device="cpu").sin()).requires_grad_()
        y = gate(x[None]).flatten()
        value = (y * x.detach()[: len(y)].cos()).sum()
        (slopes,) = torch.autograd.grad(value, x)
    return float(f"{float(value.detach() + (slopes * x.detach().cos()).sum()):.6g}")
