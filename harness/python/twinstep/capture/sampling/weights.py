"""A model's parameters: as its optimizer holds them, and as its passes read them."""

import torch

from ...support import models, quantized
from ..layouts.fsdp2 import sharded_in
from ..layouts.parts import is_on_mesh, whole


class Weights:
    """Under FSDP2 a module holds other tensors during a pass than between passes."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._own = {
            module: {key: each for key, each in module._parameters.items() if each is not None}
            for module in model.modules()
        }
        self.sharded = {}
        for each in sharded_in(model):
            for module, key in each.places:
                if not is_on_mesh(self._own[module][key]):
                    self._own[module][key] = each.state.sharded_param
                self.sharded[self._own[module][key]] = each
        #: By every name of each.
        self.named = {
            models.plain_name(f"{path}.{key}"): each
            for path, module in model.named_modules(remove_duplicate=False)
            for key, each in self._own[module].items()
        }
        self.names = {each: name for name, each in reversed(self.named.items())}

    def of(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        """Its own, as they are held."""
        return self._own[module]

    def leaf(self, held: torch.Tensor) -> torch.Tensor | None:
        """The tensor whose gradient backward computes."""
        return self.sharded[held].unsharded if held in self.sharded else held

    def outline(self, held: torch.Tensor) -> torch.Tensor:
        """As a pass reads it, without its values."""
        found = quantized.without_values(held)
        return (
            found.to(self.sharded[held].compute or found.dtype) if held in self.sharded else found
        )

    def read(self, held: torch.Tensor) -> torch.Tensor:
        """As a pass reads it. If it is sharded, all ranks must ask together."""
        if held not in self.sharded:
            return quantized.dequantized(held).detach()
        return whole(held.detach().to(self.outline(held).dtype))

    def read_all(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        return {key: self.read(each) for key, each in self.of(module).items()}
