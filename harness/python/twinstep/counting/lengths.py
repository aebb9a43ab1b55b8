"""The cost of a document of any length, from probes at a few."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache

import torch

from .library_model import LibraryModel
from .probe import Probe, probe
from .tally import Attention, Rule
from .weightless import Weightless

LONGEST_PROBE = 1024
_SPACING = 256  # of three probes: a multiple of the chunks that linear attention works in


def _last_seen(rule: Rule, queries: torch.Tensor, end: int) -> torch.Tensor:
    """Each query's furthest key towards `end`, by bisection. It sees all the keys between."""
    zero = torch.zeros((), dtype=torch.long)
    seen, unseen = queries, torch.full_like(queries, end)
    while ((unseen - seen).abs() > 1).any():
        middle = torch.where((unseen - seen).abs() > 1, (seen + unseen) // 2, seen)
        sees = rule(zero, zero, queries, middle)
        seen, unseen = middle.where(sees, seen), unseen.where(sees, middle)
    return seen


@cache
def _reach_of(rule: Rule, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    queries = torch.arange(length)
    return _last_seen(rule, queries, -1), _last_seen(rule, queries, length)


class Costs:
    """One probe if only that length is asked about. Else three, and a parabola through them."""

    def __init__(self, model: LibraryModel, longest: int, is_only_length: bool) -> None:
        self._model, self._longest = model, longest
        positions = getattr(model.config, "max_position_embeddings", None) or 0
        spacing = min(_SPACING, positions // 3) if positions >= 3 else _SPACING
        lengths = [spacing, 2 * spacing, 3 * spacing]
        if is_only_length and 1 < longest <= min(LONGEST_PROBE, max(positions, 3 * spacing)):
            lengths = [longest]
        weightless = Weightless()
        self.probes: Sequence[Probe] = [probe(model, each, weightless) for each in lengths]

    def at(self, length: int, read: Callable[[Probe], int]) -> int:
        lengths = [each.length for each in self.probes]
        return round(
            sum(
                read(each)
                * math.prod(Fraction(length - n, each.length - n) for n in lengths if n != at)
                for at, each in zip(lengths, self.probes, strict=True)
            )
        )

    def by_token(self, read: Callable[[Probe], int]) -> int:
        """The parabola's linear term. Attention's scores are in the quadratic one."""
        return max((self.at(1000, read) - self.at(-1000, read)) // 2000, 0)

    def needed(self, length: int) -> int:
        """Multiply-adds, without the head's."""
        per_pair = self.probes[-1].per_pair
        attention = sum(cost * self._pairs(each, length) for each, cost in per_pair.items())
        return max(self.at(length, lambda each: each.rest), 0) + round(attention)

    def _pairs(self, attention: Attention, length: int) -> int:
        if attention.rule is not None:
            first, last = _reach_of(attention.rule, max(self._longest, length))
            own = last[:length].clamp(max=length - 1) - first[:length] + 1
        elif self._model.whole.can_generate() and not self._model.whole.config.is_encoder_decoder:
            own = torch.arange(1, length + 1)
        else:
            own = torch.full((length,), length)
        # Keys beyond the queries' number are summaries of earlier tokens, evenly spaced.
        more = attention.keys - attention.queries
        summaries = torch.arange(1, length + 1) * more // attention.queries
        if attention.chooses_keys and (most := getattr(self._model.config, "index_topk", None)):
            (summaries if more else own).clamp_(max=most)
        return int(own.sum() + summaries.sum())
