"""A script samples from one distribution, and its loss scores the samples under another.

https://github.com/huggingface/trl/pull/3029 and https://github.com/huggingface/trl/issues/6789
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch._ops import OpOverload

from ...capture.graph import Graph
from ...capture.passes import Pass
from ...support import models
from ...support.formats import roundoff
from ...support.operators import Arguments, Keywords, intercept_operators
from ...support.patching import Guard
from ...trace.findings import Mistake

_ROWS, _MOST_TOKENS = 4, 64  # of a draw, and in all
_FEWEST_TOKENS = 4
#: Of a log-probability, in roundings of the largest logit: it has been through every layer, in two
#: ways of batching.
_ROUNDINGS = 16


@dataclass(frozen=True)
class Token:
    """One that was sampled."""

    context: tuple[int, ...]
    chosen: int
    log_prob: float
    log_probs: torch.Tensor | None = None  # of all, where the draw was seen


def _rows_of(current: Pass) -> list[list[tuple[int, int]]]:
    """For each row of its text, the real tokens, each with its column."""
    named = current.named
    ids = named.get("input_ids", next(iter(named.values()), None))
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2 or ids.is_floating_point():
        return []
    mask = named.get("attention_mask")
    is_mask = isinstance(mask, torch.Tensor) and mask.dim() == 2 and len(mask) == len(ids)
    real = (mask[:, -ids.shape[1] :] if is_mask else torch.ones_like(ids)).tolist()  # type: ignore[index]
    return [
        [(token, column) for column, token in enumerate(row) if keeps[column]]
        for row, keeps in zip(ids.tolist(), real, strict=True)
    ]


class Rollouts:
    """The first tokens that were sampled since the last update. Older ones are meant to differ."""

    def __init__(self, stack: ExitStack, guard: Guard, inferences: deque[Pass]) -> None:
        self.tokens: list[Token] = []
        self._guard, self._inferences = guard, inferences
        self._contexts: list[tuple[int, ...]] = []
        self._drawn_from: WeakSet[Pass] = WeakSet()
        intercept_operators(stack, [torch.ops.aten.multinomial.default], self._draw)

    def _draw(
        self, _: OpOverload, args: Arguments, __: Keywords, run: Callable[[], torch.Tensor]
    ) -> object:
        chosen = run()
        if self._inferences and len(self.tokens) < _MOST_TOKENS and chosen.shape[1:] == (1,):
            self._guard(self._see, self._inferences[-1], args[0], chosen[:_ROWS, 0].tolist())
        return chosen

    def _see(self, current: Pass, weights: torch.Tensor, chosen: list[int]) -> None:
        rows = [tuple(token for token, _ in row) for row in _rows_of(current)]
        if len(rows) != len(weights) or current in self._drawn_from:
            return
        self._drawn_from.add(current)
        rows = rows[:_ROWS]
        if len(self._contexts) == len(rows) and all(len(each) <= 1 for each in rows):  # by a cache
            rows = [earlier + last for earlier, last in zip(self._contexts, rows, strict=True)]
        self._contexts = rows
        log_probs = weights[:_ROWS].detach().float().log().log_softmax(-1).cpu()
        for context, token, own in zip(rows, chosen, log_probs, strict=True):
            self.tokens.append(Token(context, token, float(own[token]), own))

    def add(self, ids: Sequence[int], log_probs: Sequence[float]) -> None:
        """From an outside engine: a sequence, and the log-probabilities of its last tokens."""
        begin = len(ids) - len(log_probs)
        for position, each in list(enumerate(log_probs, begin))[: _MOST_TOKENS // _ROWS]:
            self.tokens.append(Token(tuple(ids[:position]), ids[position], each))


@dataclass(frozen=True)
class _Scored:
    token: Token
    log_prob: float  # the scorer's
    log_probs: torch.Tensor | None  # of all, unless a fused head has kept those to itself


def _scored(tokens: Sequence[Token], current: Pass, temperature: float) -> Iterator[_Scored]:
    outputs, rows = current.outputs, _rows_of(current)
    key = "log_probs" if "log_probs" in outputs else models.logits_key(outputs)
    if key is None or not rows or outputs[key].dim() != (2 if key == "log_probs" else 3):
        return
    found, width = outputs[key], next(models.tensors_in(current.named))[1].shape[-1]
    texts = [tuple(token for token, _ in row) for row in rows]
    for each in tokens:
        wanted = (*each.context, each.chosen)
        number = next((i for i, text in enumerate(texts) if text[: len(wanted)] == wanted), None)
        if number is None or not each.context:
            continue
        column = rows[number][len(wanted) - 2][1]
        if key == "log_probs":
            if value := float(found[number, column]):  # it is zero where there is no label
                yield _Scored(each, value, None)
        elif (column := column - (width - found.shape[1])) >= 0:  # it may have kept the last only
            log_probs = (found[number, column].float() / temperature).log_softmax(-1).cpu()
            yield _Scored(each, float(log_probs[each.chosen]), log_probs)


def _rms(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())


def _fitted_ratio(scored: Sequence[_Scored]) -> tuple[float, float]:
    """The sampler's temperature over the scorer's that fits best, and the gap that it leaves."""
    by_sampler = scored[0].log_probs is None
    rows = [each.token.log_probs if by_sampler else each.log_probs for each in scored]
    if any(each is None for each in rows):
        return 1, math.inf
    whole, chosen = torch.stack(rows), torch.tensor([[each.token.chosen] for each in scored])
    others = torch.tensor([each.log_prob if by_sampler else each.token.log_prob for each in scored])

    def gap(power: float) -> float:
        return _rms((whole * math.exp(power)).log_softmax(-1).gather(1, chosen)[:, 0] - others)

    power = min((each / 4 for each in range(-12, 13)), key=gap)
    for halving in range(3, 22):
        power = min((power + sign * 2.0**-halving for sign in (-1, 0, 1)), key=gap)
    return math.exp(power if by_sampler else -power), gap(power)


def _mistake(scored: Sequence[_Scored], unit: float) -> Mistake | None:
    gaps = torch.tensor([each.token.log_prob - each.log_prob for each in scored])
    seen = [one for e in scored for one in (e.log_probs, e.token.log_probs) if one is not None]
    spans = [float(each[each.isfinite()].std()) for each in seen]
    allowed = 4 * _ROUNDINGS * unit * max([1.0, *spans])
    if _rms(gaps) <= allowed:
        return None
    gap = "the scorer's probabilities are not the sampler's"
    ratio, rest = _fitted_ratio(scored)
    if rest <= min(allowed, _rms(gaps) / 4):
        return Mistake(
            "sampler-temperature",
            f"{gap}: it samples at {ratio:.2g} times the scorer's temperature",
        )
    rows = [each.token.log_probs for each in scored if each.token.log_probs is not None]
    # Where no draw was seen: cutting off the unlikely tokens can only raise the others.
    cut = any(each.isinf().any() for each in rows) if rows else gaps.min() > -allowed
    if cut:
        return Mistake(
            "sampler-truncation",
            f"{gap}: it samples with tokens cut off, as by top_k or top_p, and scores with all",
        )
    return Mistake(
        "sampler-stale-weights",
        f"{gap}, by more than rounding, and no temperature explains it: the sampler has stale "
        "weights, or one of the two has dropout or another mask",
    )


def sampler_gaps(tokens: Sequence[Token], graph: Graph) -> Iterator[Mistake]:
    """Before backward. The scorer's temperature is what the loss divides the logits by."""
    for current in graph.cotangents if tokens else ():
        edge = graph.output_edge(current, models.logits_key(current.outputs))
        fused = "log_probs" in current.outputs
        temperatures = {1.0} if fused else graph.temperatures_of(edge) if edge else set()
        every = [list(_scored(tokens, current, each)) for each in temperatures]
        unit = max(roundoff(graph.product_dtype) / 4, roundoff(torch.float32))
        found = [_mistake(each, unit) for each in every if len(each) >= _FEWEST_TOKENS]
        if found and all(found):
            yield from filter(None, found[:1])
