"""Turns one backward pass into evidence: which passes it used, and what loss it started from."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch

from ..support import models
from ..support.borrowing import borrowed
from ..support.call_sites import call_site, line_of_code
from ..support.draws import OtherDraws, give_draws, whole_giver
from ..support.formats import roundoff
from ..support.ranks import TalksToRanks, alone
from .evidence import Backward, Use
from .formulas.heads import head_of
from .formulas.recognition import Clues, recognise
from .formulas.sampled_logits import SampledHead
from .graph import Graph
from .layouts.parts import is_flat, is_on_mesh, whole
from .passes import Pass, begin_pass, end_pass
from .terms import Term, TermReader

_LARGE_ROUNDING = 2**-8  # of a logit, and so relatively of a probability


class PassReader:
    """Finds the passes of a backward. Make it before that runs, and call `finish` afterwards."""

    def __init__(
        self, stack: ExitStack, roots: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]
    ) -> None:
        self.graph = Graph(stack, roots, gradients)
        self._terms = TermReader(stack, self.graph.roots)

    def finish(self, without_gradient: Sequence[Pass]) -> Backward:
        graph = self.graph
        return Backward(
            [_use_of(each) for each in graph.cotangents],
            graph.value,
            graph.product_dtype,
            site=call_site(),
            line=line_of_code(),
            terms=self._terms.terms,
            narrow_softmax=graph.narrow_softmax,
            narrow_loss=graph.narrow_loss,
            narrow_norm=graph.narrow_norm,
            follows_inference=bool(without_gradient),
        )


class LossReader(PassReader):
    """Where no other run defines the loss, it also keeps what a replay of that needs."""

    def __init__(
        self, stack: ExitStack, roots: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]
    ) -> None:
        super().__init__(stack, roots, gradients)
        graph = self.graph
        balances = {each: graph.output_edge(each, "aux_loss") for each in graph.cotangents}
        self._balances = {each: graph.watch_total(edge) for each, edge in balances.items() if edge}
        heads = {each: head_of(each, graph) for each in graph.cotangents}
        self._heads = {
            each: SampledHead(**vars(head)) if each.sampled and head.kind == "logits" else head
            for each, head in heads.items()
            if head is not None
        }
        # A pass that only feeds another has no head of its own.
        edges = [edge for edge in balances.values() if edge is not None]
        for current in list(self._heads):
            others = [head.edge for each, head in self._heads.items() if each is not current]
            if others and graph.passes_only_through([*others, *edges]):
                del self._heads[current]
        edges += [each.edge for each in self._heads.values()]
        self._may_be_known = bool(self._heads) and graph.passes_only_through(edges)
        if self._may_be_known:
            self._factors, self._rounds = graph.factors_before(edges), graph.rounds_before(edges)
            self._only_picks = graph.only_picks_before(edges)
            for head in self._heads.values():
                head.total = graph.watch_total(head.edge, head.keep)

    def finish(self, without_gradient: Sequence[Pass]) -> Backward:
        graph, backward = self.graph, super().finish(without_gradient)
        backward.direct, backward.hidden = graph.direct, graph.hidden
        uses = dict(zip(graph.cotangents, backward.uses, strict=True))
        for current, use in uses.items():
            use.cotangents = dict(graph.cotangents[current])
        if (again := self._read_uncompiled(backward)) is not None:
            return again
        for current, head in self._heads.items():
            uses[current].likely_targets = head.labelled
        if not self._may_be_known or any(head.total() is None for head in self._heads.values()):
            return backward

        for current, head in self._heads.items():
            head.value, head.gradient = whole(head.value), whole(head.total())
            if head.kind == "inner":
                head.gradient = head.gradient.movedim(head.dim, -1)
            uses[current].head = head.kind
            self._read_balance(uses[current], current)
        narrow = self._rounds or graph.narrow_softmax
        dtypes = [head.value.dtype for head in self._heads.values()] * narrow
        dtypes += [graph.product_dtype] * graph.narrow_softmax
        unit = max(map(roundoff, [torch.float32, *dtypes]))
        clues = Clues(
            self._factors, self._only_picks, unit, graph.log_sigmoid_inputs, without_gradient
        )
        recognise(backward, {uses[each]: head for each, head in self._heads.items()}, clues)
        for current, head in self._heads.items():
            use, dtype = uses[current], graph.product_dtype
            if use.known is None or use.head != "logits" or current.sampled:
                continue
            if not use.balance:
                use.cotangents = {}
            if (
                dtype in models.NARROW
                and head.value.abs().max() * roundoff(dtype) > _LARGE_ROUNDING
            ):
                use.logits = head.value.cpu()
        return backward

    def _read_balance(self, use: Use, current: Pass) -> None:
        if (balance := current.outputs.get("aux_loss")) is None or not float(balance):
            return
        gradient = self._balances[current]() if current in self._balances else None
        config = getattr(current.module, "config", None)
        use.balance, use.balance_weight = float(balance), 0 if gradient is None else float(gradient)
        use.balance_gradient = use.balance_weight
        config = getattr(config, "text_config", config)
        use.balance_setting = float(getattr(config, "router_aux_loss_coef", 0))
        use.balance_roundoff = roundoff(balance.dtype)

    def _read_uncompiled(self, outer: Backward) -> Backward | None:
        """A compiled model hides how it made its loss, so its code is run once more, plainly."""
        used = self.graph.cotangents
        hidden = [each for each in used if each.compiled and each not in self._heads]
        tensors = (one for each in hidden for one in each.module.parameters())
        if any(is_on_mesh(each) or is_flat(each) or hasattr(each, "ds_id") for each in tensors):
            return None
        if any(each.sampled and each.draws for each in hidden):  # whose values were not kept
            return None
        if not hidden or outer.direct or outer.hidden or any(each.inputs for each in used):
            return None
        if any(one.numel() != 1 for cotangents in used.values() for one in cotangents.values()):
            return None
        linear = sum(
            float(each.outputs[key] * c) for each, found in used.items() for key, c in found.items()
        )
        if not math.isclose(linear, outer.value, rel_tol=2 * roundoff(outer.product_dtype)):
            return None
        try:
            backward = _read_again(used)
        except (OtherDraws, TalksToRanks):
            return None
        for use, first in zip(backward.uses, outer.uses, strict=False):
            use.compiled, use.site, use.dropped = True, first.site, first.dropped

        def with_outer_way(term: Term) -> Term:
            way = outer.terms[0] if outer.terms else term
            return replace(
                term, factors=way.factors + term.factors, divisors=way.divisors + term.divisors
            )

        backward.terms = list(map(with_outer_way, backward.terms))
        backward.weightings = {key: with_outer_way(t) for key, t in backward.weightings.items()}
        return backward


def _read_again(used: dict[Pass, dict[str, torch.Tensor]]) -> Backward:
    roots, gradients = [], []
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(alone())
        for module in dict.fromkeys(each.module for each in used):
            leaves = stack.enter_context(borrowed(module)).values()
            vectors = [each for each in leaves if each.dim() == 1 and each.is_floating_point()]
            for each in leaves if vectors and next(iter(used)).sampled else ():
                each.requires_grad_(each is vectors[-1])  # backward then ends soon after the head
        for current, cotangents in used.items():
            again = begin_pass(current.module, current.args, current.kwargs, current.sampled)
            again.watching.close()
            give_draws(stack, giver := whole_giver(current.draws), current.draws.states)
            device = next(current.module.parameters()).device.type
            with torch.autocast(device, current.autocast, enabled=current.autocast is not None):
                output = current.module(*current.args, **current.kwargs)
            giver.end_forward()
            end_pass(again, output)
            again.autocast, again.buffers = current.autocast, current.buffers
            again.draws, again.variables = current.draws, current.variables
            outputs = dict(models.tensors_in(output))
            for key, gradient in cotangents.items():
                if key in outputs and outputs[key].requires_grad and gradient.any():
                    roots.append(outputs[key])
                    gradients.append(gradient)
        reader = LossReader(stack, roots, gradients)
        torch.autograd.backward(roots, gradients)
        return reader.finish(())


def _use_of(current: Pass) -> Use:
    return Use(
        current.module,
        current.args,
        current.kwargs,
        current.named,
        current.buffers,
        current.modes,
        current.autocast,
        current.compiled,
        current.draws,
        current.site,
        cotangents={},
        sizes={
            key: float(whole(each).double().nan_to_num(0, 0, 0).norm())
            for key, each in current.outputs.items()
            if not current.sampled
        },
        derived=bool(current.inputs),
        choices=current.choices,
        variables=current.variables,
        dropped=set(current.frozen),
    )
