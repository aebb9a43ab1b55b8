"""How a step keeps the tensors that have a parameter's shape."""

import torch

from .layouts.parts import local


class Copies:
    """Whole. sampling/elements.py keeps less."""

    def weights(self, parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        """Of the weights, or of an optimizer's slot."""
        return tensor.detach().clone()

    def gradient(self, parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to_dense().detach().clone()

    def applied(self, parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        """Of the gradient that an optimizer gets."""
        return self.gradient(parameter, tensor)

    def fingerprint(self, parameter: torch.Tensor) -> torch.Tensor:
        """The weights whose sum shows a change. They need not be a copy."""
        return local(parameter.detach())

    def elements(self, parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """From a gradient's copy, the part that goes with the copy of the weights."""
        return gradient

    def of_gradient(self, parameter: torch.Tensor) -> torch.Tensor:
        """Zeros if it has none."""
        found = parameter.grad
        return self.gradient(parameter, torch.zeros_like(parameter) if found is None else found)
