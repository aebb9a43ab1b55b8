"""What one rank has seen of the step under way."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..support.documents import Piece
from . import optimizers
from .evidence import Backward
from .layouts.parts import is_flat, local


def gradient_of(parameter: Any) -> Any:
    gradient = parameter.grad
    return torch.zeros_like(parameter) if gradient is None else gradient.to_dense().detach().clone()


def fingerprint(parameters: Iterable[Any]) -> list[float]:
    """Changes when any of them does."""
    steady = (local(each.detach()) for each in parameters if not is_flat(each))
    return [float(each.sum(dtype=torch.float64).nan_to_num()) for each in steady]


@dataclass
class TensorUpdate:
    """One tensor, as its optimizer found it."""

    optimizer: Any
    description: str  # of the optimizer
    settings: optimizers.Settings
    updates_before: int
    weights: Any
    applied: Any  # the gradient that the optimizer got; None if it had none
    slots_before: dict[str, Any]
    slots_after: dict[str, Any] = field(default_factory=dict)


@dataclass
class Step:
    backwards: list[Backward] = field(default_factory=list)
    passes: int = 0  # with gradients and in training mode, whether or not a backward followed
    discarded: int = 0  # backward passes whose gradient was zeroed again
    fingerprints: list[list[float]] = field(
        default_factory=list
    )  # of the weights, at each backward
    carried: set[Any] = field(default_factory=set)  # tensors that kept an earlier step's gradient

    # By parameter: after the last backward; and at the first clipping, or else at the update.
    raw: dict[Any, Any] = field(default_factory=dict)
    versions: dict[Any, int] = field(default_factory=dict)
    gradient: dict[Any, Any] = field(default_factory=dict)
    edits: int = 0
    clippings: list[dict[str, Any]] = field(default_factory=list)
    updates: dict[Any, TensorUpdate] = field(default_factory=dict)

    stepped_twice: set[Any] = field(default_factory=set)
    idle_clippings: list[dict[str, Any]] = field(default_factory=list)  # that clipped nothing

    begun: list[Any] = field(default_factory=list)  # optimizers
    finished: list[Any] = field(default_factory=list)
    skipped: bool = False
    loss_scale: float = 1

    narrow_updates: set[Any] = field(default_factory=set)  # whose optimizer multiplies in 16 bits

    heard: Any = None  # by the taps, on this rank

    # Once the ranks' steps have been gathered.
    layout: dict[str, Any] = field(default_factory=dict)  # as a trace has it
    on_twin: bool = False  # the tensors are an unsharded copy's
    shards: dict[Any, Any] = field(default_factory=dict)  # the rank that holds each element
    working: dict[Any, Any] = field(default_factory=dict)  # copies of the new master weights
    compute_format: Any = None  # of the weights in a pass, if narrower than those that are stepped
    reduce_format: Any = None
    obstacle: str = ""  # to judging the gradient by a definition
    ambiguity: str = ""  # why not even a base can judge it

    # From the user.
    given: list[Piece] = field(default_factory=list)
    given_batches: int = 0
    targets: list[Any] = field(default_factory=list)
    loss: float | None = None

    def after_backward(self, parameters: Sequence[Any]) -> None:
        with_gradient = [each for each in parameters if each.grad is not None]
        self.raw = {each: gradient_of(each) for each in with_gradient}
        self.versions = {each: each.grad._version for each in with_gradient}
        self.idle_clippings += self.clippings
        self.gradient, self.clippings = {}, []  # a clipping so far was not the step's last

    def keep_gradient(self, parameters: Iterable[Any]) -> None:
        for each in parameters:
            if each not in self.gradient:
                self.gradient[each] = gradient_of(each)
                if each.grad is not None and each in self.versions:
                    self.edits = max(self.edits, each.grad._version - self.versions[each])

    def before_update(self, optimizer: Any, groups: Any = None) -> None:
        # A fused optimizer is called whatever happened, and skips and unscales by itself.
        self.skipped |= bool(getattr(optimizer, "found_inf", False))
        scale = getattr(optimizer, "grad_scale", None)
        for group in groups or optimizer.param_groups:
            trained = [each for each in group["params"] if optimizers.is_trained(each)]
            self.keep_gradient(trained)
            for each in trained:
                if each in self.updates:
                    self.stepped_twice.add(each)
                    self.updates[each].settings = {"name": "other", "lr": 0}
                    continue
                applied = None if each.grad is None else gradient_of(each)
                if scale is not None and applied is not None:
                    applied, self.gradient[each] = applied / scale, self.gradient[each] / scale
                settings = optimizers.settings_of(optimizer, group, each)
                self.updates[each] = TensorUpdate(
                    optimizer,
                    optimizers.description_of(optimizer),
                    settings,
                    optimizers.updates_of(optimizer, group, each),
                    each.detach().clone(),
                    applied,
                    optimizers.slots_of(optimizer, settings, each),
                )

    def after_updates(self) -> None:
        for each, found in self.updates.items():
            found.slots_after = optimizers.slots_of(found.optimizer, found.settings, each)

    def later_factor(self) -> float:
        """By how much the script's own code changed the gradient's norm after backward."""
        both = [each for each in self.raw if each in self.gradient]
        before, after = (
            math.hypot(*(float(found[each].double().norm()) for each in both))
            for found in (self.raw, self.gradient)
        )
        return after * self.loss_scale / before if before > 0 else 1
