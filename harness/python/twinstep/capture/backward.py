"""Turns one backward pass into evidence: which passes it used, and what loss it started from."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from ..support import models
from ..support.borrowing import borrowed
from ..support.documents import declared_targets
from ..support.formats import roundoff
from .evidence import Backward, Use
from .formulas.preference import log_probs_key, recognise_dpo
from .formulas.targets import Clues, fit_of_fused_loss, fit_of_log_probs, fit_of_logits
from .graph import Graph, ends_in_log_softmax
from .layouts.parts import is_flat, is_on_mesh, whole
from .passes import Edge, Pass, begin_pass, end_pass

_LARGE_ROUNDING = 2**-8  # of a logit, and so relatively of a probability


@dataclass
class _Head:
    """The tensor of a pass at which the loss may have met its targets."""

    kind: Literal["logits", "log_probs", "fused", "inner"]
    edge: Edge
    value: Any
    dim: int = -1  # of the classes
    gradient: Callable[[], Any] = lambda: None


class BackwardReader:
    """Make it before backward runs, and call `finish` afterwards."""

    def __init__(self, stack: ExitStack, roots: Sequence[Any], gradients: Sequence[Any]) -> None:
        self.graph = graph = Graph(stack, roots, gradients)
        balances = {each: graph.output_edge(each, "aux_loss") for each in graph.cotangents}
        self._balances = {each: graph.watch_total(edge) for each, edge in balances.items() if edge}
        heads = {each: self._head_of(each) for each in graph.cotangents}
        self._heads = {each: head for each, head in heads.items() if head is not None}
        # A pass that only feeds another has no head of its own.
        edges = [edge for edge in balances.values() if edge is not None]
        for current in list(self._heads):
            others = [head.edge for each, head in self._heads.items() if each is not current]
            if others and graph.passes_only_through([*others, *edges]):
                del self._heads[current]
        self._whole = graph.passes_only_through(
            [*(each.edge for each in self._heads.values()), *edges]
        )
        edges += [each.edge for each in self._heads.values()]
        alone = self._whole and len(self._heads) == 1
        self._clues = Clues(
            factors=graph.factors_before(edges) if self._whole else [],
            nll_targets=graph.nll_targets_before(edges) if alone else [],
            value=graph.value if alone else None,
        )
        self._rounds = not self._whole or graph.rounds_before(edges)
        self._adds_narrowly = self._whole and graph.adds_narrowly_before(edges)
        self._squares = self._whole and graph.squares_before(edges)
        for head in self._heads.values():
            head.gradient = graph.watch_total(head.edge)

    def _head_of(self, current: Pass) -> _Head | None:
        graph, outputs = self.graph, current.outputs
        key = models.logits_key(outputs)
        if key is not None and (edge := graph.output_edge(current, key)):
            unchanged = outputs[key]._version == current.versions[key]
            if not ends_in_log_softmax(edge):
                return _Head("logits", edge, outputs[key]) if unchanged else None
        targets = _library_targets(current)
        if targets is not None:
            key = log_probs_key(outputs, targets)
            if key is not None and (edge := graph.output_edge(current, key)):
                return _Head("log_probs", edge, outputs[key])
            if "logits" not in outputs and (edge := graph.output_edge(current, "loss")):
                return _Head("fused", edge, outputs["loss"])
        inner = graph.inner_log_softmax(current)
        return _Head("inner", *inner) if inner is not None else None

    def finish(self, without_gradient: Sequence[Pass]) -> Backward:
        graph = self.graph
        if (again := self._read_uncompiled()) is not None:
            return again
        uses = {each: _use_of(each, cotangents) for each, cotangents in graph.cotangents.items()}
        backward = Backward(
            list(uses.values()),
            graph.value,
            graph.product_dtype,
            graph.leaked,
            graph.narrow_softmax,
            rounded_weights=self._rounds or graph.narrow_softmax,
        )
        dtypes = [torch.float32]
        for current, head in self._heads.items():
            gradient = head.gradient()
            if gradient is not None:
                dtypes.append(gradient.dtype)
                head.value = whole(head.value)
                self._fit(uses[current], current, head, whole(gradient))
        dtype = max(dtypes, key=roundoff)
        if (
            not self._whole
            or not self._heads
            or any(uses[each].fit is None for each in self._heads)
        ):
            for use in backward.uses:
                use.fit = None
            return backward

        for current in self._heads:
            self._weigh_balance(uses[current], current, backward)
        if _has_its_value(backward, dtype):
            backward.kind = "cross-entropy"
        else:
            backward.preference = recognise_dpo(
                backward.uses,
                graph.value,
                graph.log_sigmoid_inputs,
                without_gradient,
                max(dtype, graph.product_dtype, key=roundoff),
            )
            backward.kind = "dpo" if backward.preference else "unknown"
        for use in backward.uses:
            if use.head == "logits" and not use.balance:
                use.cotangents = {}
        return backward

    def _read_uncompiled(self) -> Backward | None:
        """A compiled model hides how it made its loss, so its code is run once more, plainly."""
        used = self.graph.cotangents
        hidden = [each for each in used if each.compiled and each not in self._heads]
        tensors = (one for each in hidden for one in each.module.parameters())
        if any(is_on_mesh(each) or is_flat(each) or hasattr(each, "ds_id") for each in tensors):
            return None
        scalars = all(
            each.numel() == 1 for cotangents in used.values() for each in cotangents.values()
        )
        if not hidden or not scalars or self.graph.leaked or any(each.inputs for each in used):
            return None
        roots, gradients = [], []
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            for module in dict.fromkeys(each.module for each in used):
                stack.enter_context(borrowed(module))
            for current, cotangents in used.items():
                again = begin_pass(current.module, current.args, current.kwargs)
                device = next(current.module.parameters()).device.type
                with torch.autocast(device, current.autocast, enabled=current.autocast is not None):
                    output = current.module(*current.args, **current.kwargs)
                end_pass(again, output)
                again.autocast, again.buffers = current.autocast, current.buffers
                outputs = dict(models.tensors_in(output))
                for key, gradient in cotangents.items():
                    if outputs[key].requires_grad and gradient.any():
                        roots.append(outputs[key])
                        gradients.append(gradient)
            reader = BackwardReader(stack, roots, gradients)
            torch.autograd.backward(roots, gradients)
            backward = reader.finish(())
        linear = sum(
            float(each.outputs[key] * c) for each, found in used.items() for key, c in found.items()
        )
        if not math.isclose(linear, self.graph.value, rel_tol=2 * roundoff(backward.product_dtype)):
            backward.kind = "unknown"
        for use in backward.uses:
            use.compiled = True
        return backward

    def _fit(self, use: Use, current: Pass, head: _Head, gradient: Any) -> None:
        use.head = head.kind
        use.likely_targets = labelled = _library_targets(current)
        if head.kind == "log_probs":
            use.fit = fit_of_log_probs(head.value, gradient, labelled)
        elif head.kind == "fused":
            use.fit = fit_of_fused_loss(use, float(head.value), float(gradient), labelled)
        else:
            logits, gradient = head.value.movedim(head.dim, -1), gradient.movedim(head.dim, -1)
            use.fit, use.likely_targets = fit_of_logits(
                use, logits, gradient, labelled, self._clues
            )
            # A small z-loss that was not recognised would pass for a part of the weight. A small
            # term that is added to a rounded one is rounded the same way at every class.
            if use.fit is not None and (
                self._rounds or self._adds_narrowly or (self._squares and not use.fit.form.z_loss)
            ):
                use.fit = replace(use.fit, fine_doubt=None)
            dtype = self.graph.product_dtype
            if dtype in models.NARROW and logits.abs().max() * roundoff(dtype) > _LARGE_ROUNDING:
                use.logits = logits.cpu()

    def _weigh_balance(self, use: Use, current: Pass, backward: Backward) -> None:
        """The loss's value says what weight the term should have, even if it got no gradient."""
        balance = current.outputs.get("aux_loss")
        if balance is None or use.fit is None or use.head == "fused" or not float(balance):
            return
        gradient = self._balances[current]() if current in self._balances else None
        config = getattr(current.module, "config", None)
        use.balance, use.balance_weight = float(balance), 0 if gradient is None else float(gradient)
        use.balance_setting = float(getattr(config, "router_aux_loss_coef", 0))
        if len(self._heads) > 1:
            return
        fit, doubt = use.fit, 2 * roundoff(torch.float32)
        if "loss" in use.cotangents:
            share = float(use.cotangents["loss"])
            rest = share * (float(current.outputs["loss"]) - use.balance_setting * use.balance)
            doubt = 2 * roundoff(current.outputs["loss"].dtype)
        else:
            share, rest = float(fit.weights.sum()), float((fit.weights * fit.losses).sum())
            doubt += float(fit.doubt[fit.chosen].median())
        slack = (
            doubt * abs(rest)
            + roundoff(balance.dtype) * 2 * share * use.balance_setting * use.balance
        )
        if abs(backward.value - rest - use.balance_weight * use.balance) > slack:
            use.balance_weight = share * use.balance_setting


class PassReader:
    """In place of a BackwardReader where another run defines the loss: it only finds the passes."""

    def __init__(self, stack: ExitStack, roots: Sequence[Any], gradients: Sequence[Any]) -> None:
        self.graph = Graph(stack, roots, gradients)

    def finish(self, without_gradient: Sequence[Pass]) -> Backward:
        graph = self.graph
        return Backward(
            [_use_of(each, {}) for each in graph.cotangents],
            graph.value,
            graph.product_dtype,
            narrow_softmax=graph.narrow_softmax,
            narrow_loss=graph.narrow_loss,
            follows_inference=bool(without_gradient),
        )


def _library_targets(current: Pass) -> Any:
    return (
        declared_targets(current.named) if models.is_causal_language_model(current.module) else None
    )


def _use_of(current: Pass, cotangents: dict[str, Any]) -> Use:
    return Use(
        current.module,
        current.args,
        current.kwargs,
        current.named,
        current.buffers,
        current.modes,
        current.autocast,
        current.compiled,
        current.drew_random_numbers,
        dict(cotangents),
        sizes={
            key: float(whole(each).double().nan_to_num(0, 0, 0).norm())
            for key, each in current.outputs.items()
            if each._version == current.versions[key]
        },
        derived=bool(current.inputs),
        choices=current.choices,
    )


def _has_its_value(backward: Backward, dtype: Any) -> bool:
    """Other functions of the targets' probabilities have such a gradient, but another value."""
    total = sum(use.balance_weight * use.balance for use in backward.uses)
    slack = 2 * roundoff(dtype) * abs(total)
    for fit in backward.fits:
        if (fit.weights < 0).any():
            return False
        total += float((fit.weights * fit.losses).sum())
        doubt = fit.doubt.clamp_max(1) * fit.losses + 2 * roundoff(dtype) * (fit.losses + 1)
        slack += float((fit.weights * doubt).sum())
    without_targets = not any(fit.chosen.any() for fit in backward.fits)  # a mean of nothing is NaN
    return abs(backward.value - total) <= slack or (without_targets and math.isnan(backward.value))
