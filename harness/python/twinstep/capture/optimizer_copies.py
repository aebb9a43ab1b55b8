"""Copies an optimizer with its tensors, so that its step can be replayed."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from ..support import models
from ..support.causes import cause_of
from ..support.generators import GeneratorStates
from .layouts.parts import whole

Convert = Callable[[torch.Tensor], torch.Tensor]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def copy_of(optimizer: Optimizer, convert: Convert) -> Optimizer:
    """Without hooks. `convert` is applied to its parameters, their gradients and its state."""
    memo: dict[int, object] = {}
    for each in parameters_of(optimizer):
        copied = torch.nn.Parameter(convert(each.detach()).clone(), each.requires_grad)
        vars(copied).update(vars(each) if type(each) is type(copied) else {})
        copied.grad = None if each.grad is None else convert(each.grad.detach()).clone()
        memo[id(each)] = copied
    return _copy(optimizer, convert, memo)


def _copy(optimizer: Optimizer, convert: Convert, memo: dict[int, object]) -> Optimizer:
    """An optimizer's own way to be copied would drop most of its attributes."""
    copied = memo[id(optimizer)] = object.__new__(type(optimizer))
    for _, tensor in models.tensors_in(list(optimizer.state.values())):
        if tensor.dim() > 0 and id(tensor) not in memo:
            memo[id(tensor)] = copy.deepcopy(convert(tensor.detach()))
    attributes = {key: each for key, each in vars(optimizer).items() if key != "step"}
    for key, value in attributes.items():
        if key.startswith("_optimizer_") and key.endswith("_hooks"):
            memo[id(value)] = type(value)()
        elif type(value).__module__.startswith("torch.distributed"):
            memo[id(value)] = value
        for inner in value if isinstance(value, list | tuple) else [value]:
            if isinstance(inner, Optimizer) and id(inner) not in memo:
                _copy(inner, convert, memo)
    vars(copied).update(copy.deepcopy(attributes, memo))
    return copied


@dataclass
class Snapshot:
    """An optimizer just before its step, on whole tensors."""

    optimizer: Optimizer | None
    failure: str = ""  # why there is none
    states: GeneratorStates = field(default_factory=GeneratorStates.now)
    #: What each call of its closure gave: the loss, and each parameter's gradient.
    closures: list[tuple[object, list[torch.Tensor | None]]] = field(default_factory=list)

    def add_closure(self, optimizer: Optimizer, loss: object) -> None:
        gradients = [each.grad for each in parameters_of(optimizer)]
        self.closures.append(models.copied((loss, gradients), whole))


def snapshot_of(optimizer: Optimizer) -> Snapshot:
    if hasattr(optimizer, "__del__"):  # a copy would step that state, and then free it
        return Snapshot(None, "it keeps state outside Python")
    try:
        return Snapshot(copy_of(optimizer, whole))
    except Exception as error:  # copying runs the user's code
        return Snapshot(None, f"it cannot be copied: {cause_of(error)}")
