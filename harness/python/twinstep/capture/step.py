"""What one rank has seen of the step under way."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch.optim import Optimizer

from ..support.call_sites import line_of_code
from ..support.documents import Piece
from ..support.formats import roundoff
from ..trace.findings import Mistake
from ..trace.measures import Measure
from . import optimizers
from .by_hand import UpdateByHand
from .cached import CachedRows, PassSketch, measure_repeats, sketch_pass
from .changes import Change, History
from .copies import Copies
from .evidence import Backward
from .graph import Graph
from .layouts.parts import is_flat
from .modules.listener import Heard
from .optimizer_copies import Snapshot
from .passes import Pass
from .sampling.sampler import Sample

Tensors = dict[torch.Tensor, torch.Tensor]  # by parameter


def fingerprint(parameters: Iterable[torch.Tensor], copies: Copies) -> list[float]:
    """Changes when any of them does."""
    steady = (copies.fingerprint(each) for each in parameters if not is_flat(each))
    return [float(each.sum(dtype=torch.float64).nan_to_num()) for each in steady]


def _sketches_of(current: Pass) -> list[PassSketch]:
    sketch = sketch_pass(current.module, current.site, current.named, current.outputs)
    return [] if sketch is None else [sketch]


@dataclass
class TensorUpdate:
    """One tensor, as its optimizer found it."""

    optimizer: Optimizer | None
    description: str  # of the optimizer
    settings: optimizers.Settings
    updates_before: int
    weights: torch.Tensor
    applied: torch.Tensor | None  # the gradient that the optimizer got; None if it had none
    slots_before: dict[str, torch.Tensor]
    slots_after: dict[str, torch.Tensor] = field(default_factory=dict)
    #: What its own code adds to the weights when it is replayed, by a trace's name for that run.
    replays: dict[str, torch.Tensor] = field(default_factory=dict)
    mixes_elements: bool = False  # that code takes norms or products


@dataclass
class Step:
    copies: Copies = field(default_factory=Copies)
    backwards: list[Backward] = field(default_factory=list)
    #: With gradients and in training mode, whether or not a backward followed: by module, site, and
    #: whether an input needs a gradient. An attack's pass is made for that one alone.
    passes: Counter[tuple[torch.nn.Module, str, bool]] = field(default_factory=Counter)
    inferences: list[PassSketch] = field(default_factory=list)  # in training mode
    repeats: list[PassSketch] = field(default_factory=list)  # passes after a loss on cached outputs
    cached: CachedRows = field(default_factory=CachedRows)
    handed_on: list[Measure] = field(default_factory=list)  # of the outputs that got its gradients
    discarded: int = 0  # backward passes whose gradient was zeroed again
    #: Of the weights, at each backward.
    fingerprints: list[list[float]] = field(default_factory=list)
    carried: Tensors = field(default_factory=dict)  # gradients that an earlier step left
    spent: set[torch.Tensor] = field(default_factory=set)  # those that it had stepped with

    raw: Tensors = field(default_factory=dict)  # after the last backward
    gradient: Tensors = field(default_factory=dict)  # at the first clipping, or else at the update
    versions: dict[torch.Tensor, int] = field(default_factory=dict)
    edits: int = 0
    #: Up to `gradient`, and from there to the update.
    histories: dict[torch.Tensor, list[History | None]] = field(default_factory=dict)
    clippings: list[dict[str, Any]] = field(default_factory=list)
    idle_clippings: list[dict[str, Any]] = field(default_factory=list)  # that clipped nothing
    loss_scale: float = 1
    skipped: bool = False
    stale: bool = False  # a gradient that an optimizer had stepped with was added to
    update_line: str = ""
    mistakes: list[Mistake] = field(default_factory=list)  # that its graphs have shown

    begun: list[Optimizer] = field(default_factory=list)
    finished: list[Optimizer] = field(default_factory=list)
    updates: dict[torch.Tensor, TensorUpdate] = field(default_factory=dict)
    snapshots: dict[Optimizer, Snapshot] = field(default_factory=dict)  # of those we cannot define
    clipped_midway: bool = False  # a clipping cut the gradient, and a backward pass followed
    by_hand: bool = False
    update_factors: set[float] = field(default_factory=set)  # in an update by hand
    update_obstacle: str = ""  # to its replay
    stepped_twice: set[torch.Tensor] = field(default_factory=set)
    narrow_updates: set[torch.Tensor] = field(default_factory=set)  # that multiply in 16 bits

    heard: Heard | None = None  # by the taps, on this rank
    sample: Sample | None = None  # which stands for their passes

    # Once it is closed. Each change comes with whether it followed a clipping of PyTorch's.
    changes: dict[torch.Tensor, list[tuple[Change, bool]]] = field(default_factory=dict)
    has_unclipped: bool = False  # `raw` is then the gradient before the script's own clipping

    # Once the ranks' steps have been gathered.
    layout: dict[str, Any] = field(default_factory=dict)  # as a trace has it
    on_twin: bool = False  # the tensors are an unsharded copy's
    shards: Tensors = field(default_factory=dict)  # the rank that holds each element
    updated: Tensors = field(default_factory=dict)  # the new master weights, if they lie elsewhere
    working: Tensors = field(default_factory=dict)  # copies of the new master weights
    compute_format: torch.dtype | None = None  # of the weights in a pass, if that is narrower
    reduce_format: torch.dtype | None = None
    obstacle: str = ""  # to judging the gradient by a definition
    ambiguity: str = ""  # why not even a base can judge it

    # From the user.
    given: list[Piece] = field(default_factory=list)
    given_batches: int = 0
    targets: list[torch.Tensor] = field(default_factory=list)
    loss: float | None = None

    def after_backward(self, parameters: Sequence[torch.Tensor]) -> None:
        with_gradient = [each for each in parameters if each.grad is not None]
        self.raw = {each: self.copies.of_gradient(each) for each in with_gradient}
        self.versions = {each: each.grad._version for each in with_gradient}
        self.idle_clippings += self.clippings
        is_of_one_loss = len({each.site for each in self.backwards[-2:]}) == 1
        self.clipped_midway |= is_of_one_loss and any(
            each.get("norm", 0) > each.get("max_norm", math.inf) for each in self.clippings
        )
        # A clipping so far was not the step's last.
        self.gradient, self.histories, self.clippings = {}, {}, []

    def add_inference(self, current: Pass) -> None:
        self.inferences += _sketches_of(current)

    def add_backward(self, backward: Backward, graph: Graph, is_nested: bool) -> None:
        if self.inferences and (is_nested or not all(e.reaches_weights for e in self.backwards)):
            self.repeats += chain(*map(_sketches_of, graph.cotangents))
        self._follow_cached_gradients(backward, graph)
        self.backwards.append(backward)

    def _follow_cached_gradients(self, backward: Backward, graph: Graph) -> None:
        outputs = self.cached.take_watched()
        for current, gradients in graph.cotangents.items():
            outputs += [
                (each, gradients[key]) for key, each in current.outputs.items() if key in gradients
            ]
        if not backward.reaches_weights:
            self.cached.see_loss(graph.leaves)
        elif all(each.reduction == "sum" for each in backward.terms):  # it is no loss of its own
            for output, gradient in outputs:
                self.handed_on += self.cached.measure(output, gradient, graph.product_dtype)

    def keep_gradient(self, parameters: Iterable[torch.Tensor]) -> None:
        for each in parameters:
            if each not in self.gradient:
                self.gradient[each] = self.copies.of_gradient(each)
                if each.grad is not None and each in self.versions:
                    self.edits = max(self.edits, each.grad._version - self.versions[each])

    def gradient_of(self, parameter: torch.Tensor) -> torch.Tensor:
        known = self.gradient.get(parameter)
        return self.copies.of_gradient(parameter) if known is None else known

    def before_update(
        self, optimizer: Optimizer, groups: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        # A fused optimizer is called whatever happened, and skips and unscales by itself.
        self.skipped |= bool(getattr(optimizer, "found_inf", False))
        scale, self.update_line = getattr(optimizer, "grad_scale", None), line_of_code()
        for group in groups or optimizer.param_groups:
            trained = [each for each in group["params"] if optimizers.is_trained(each)]
            self.keep_gradient(trained)
            for each in trained:
                if each in self.updates:
                    self.stepped_twice.add(each)
                    self.updates[each].settings = {"name": "other", "lr": 0}
                    continue
                applied = None if each.grad is None else self.copies.applied(each, each.grad)
                settings = optimizers.settings_of(optimizer, group, each)
                self.updates[each] = TensorUpdate(
                    optimizer,
                    optimizers.description_of(optimizer),
                    settings,
                    optimizers.updates_of(optimizer, group, each),
                    self.copies.weights(each, each),
                    applied if scale is None or applied is None else applied / scale,
                    optimizers.slots_of(optimizer, settings, each, self.copies),
                )

    def update_by_hand(self, update: UpdateByHand, factors: set[float], recording: bool) -> None:
        """All that follows the last backward is a part of it."""
        self.by_hand, self.update_factors = True, factors
        sitting_out = self.spent - set(update.moved())  # while it is another model's turn
        self.spent -= sitting_out
        self.fingerprints = []  # any earlier change of the weights would have ended the step
        for each, weights in update.weights.items() if recording else ():
            gradient = self.gradient.setdefault(each, self.raw.get(each, torch.zeros_like(weights)))
            applied = None if each in sitting_out else gradient
            self.updates[each] = TensorUpdate(
                None, "an update by hand", {"name": "other", "lr": 0}, 0, weights, applied, {}
            )
            self.updates[each].replays = {"plain0_change": update.true_change(each)}

    def close(self, may_be_stale: bool) -> None:
        """After its updates. From here on, no gradient has the loss scale."""
        for each, found in self.updates.items():
            if found.optimizer is not None:
                found.slots_after = optimizers.slots_of(
                    found.optimizer, found.settings, each, self.copies
                )
        if self.loss_scale != 1:
            self.raw = {each: raw / self.loss_scale for each, raw in self.raw.items()}
            self.carried = {each: old / self.loss_scale for each, old in self.carried.items()}
        unclipped = {each: self._read_changes(each) for each in self.histories}
        self.has_unclipped = any(each is not None for each in unclipped.values())
        for each in self.raw.keys() - self.updates.keys():  # which the script may have zeroed since
            self.gradient[each] = self.raw[each]
        if self.has_unclipped:
            self.raw = self.gradient | {
                key: one for key, one in unclipped.items() if one is not None
            }
        stale = self.spent & self.carried.keys() & self.updates.keys()
        self.stale = bool(stale)
        if not may_be_stale:  # the truth lacks those
            self.carried = {each: old for each, old in self.carried.items() if each not in stale}
        if self.heard is not None:
            self.heard.whole += self.handed_on
        if self.repeats and self.heard is not None:
            dtype = max((each.product_dtype for each in self.backwards), key=roundoff)
            self.heard.whole += measure_repeats(self.inferences, self.repeats, dtype)
        kinds = [
            Counter((use.module, use.site, use.derived) for use in each.uses)
            for each in self.backwards
        ]
        used = sum(kinds, Counter())
        for backward, calls in zip(self.backwards, kinds, strict=True):
            unused = [(self.passes[each] - used[each]) // times for each, times in calls.items()]
            backward.lost = max(min(unused, default=0), 0)

    def _read_changes(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """Returns its gradient with all constants and without the other changes, if it had any."""
        first, *later = self.histories[parameter]
        if first is None:
            return None
        changes = [(change, False) for change in first.changes]
        changes += [(change, True) for each in later if each for change in each.changes]

        def unscales(change: Change) -> bool:
            return self.loss_scale != 1 and math.isclose(
                change.factor * self.loss_scale, 1, rel_tol=1e-6
            )

        own = [change for change in first.changes if not unscales(change)]
        is_scaled = self.loss_scale != 1 and len(own) == len(first.changes)
        if is_scaled:
            self.gradient[parameter] = self.gradient[parameter] / self.loss_scale
        self.changes[parameter] = [each for each in changes if not unscales(each[0])]
        begin = next((i for i, each in enumerate(first.changes) if each.kind != "constant"), None)
        since = first.changes[begin:] if begin is not None else ()
        clips = any(each.kind != "constant" for each in own)
        shrinks = (
            i
            for i, each in enumerate(first.changes)
            if each.kind != "constant" and each.factor <= 1
        )
        if is_scaled and later:
            self.changes[parameter].append((Change("unscaling"), True))
        elif (cut := next(shrinks, None)) is not None and (
            is_scaled or any(map(unscales, first.changes[cut + 1 :]))
        ):
            self.changes[parameter].append((Change("unscaling"), False))
        if not clips:
            return None

        def product(chosen: Sequence[Change]) -> float:
            constants = (one.factor for one in chosen if one.kind == "constant" or unscales(one))
            return math.prod(constants)

        if first.before is not None and first.before.numel() == self.gradient[parameter].numel():
            scale = self.loss_scale if is_scaled else 1
            return first.before.view_as(self.gradient[parameter]) * (product(since) / scale)
        return self.raw[parameter] * product(own) if parameter in self.raw else None
