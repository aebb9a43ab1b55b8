"""Chooses the tokens of a pass at which its modules are judged."""

import random
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ...support.documents import IGNORED, Layout, declared_targets, is_text, layout_of
from ...trace.measures import Tokens
from ..options import CannotSample, NotByToken

ROWS = 16


@dataclass(frozen=True)
class Selection:
    """Some tokens of a batch, as one sequence."""

    batch: tuple[int, int]
    index: torch.Tensor  # [n], into the flat batch
    ids: torch.Tensor  # [1, n], like the next
    positions: torch.Tensor
    tokens: Tokens

    def is_shared(self, tensor: torch.Tensor) -> bool:
        """Whether one sequence stands for all, as with the rotary angles."""
        return self.batch[0] > 1 and tensor.shape[:2] == (1, self.batch[1])

    def cut(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A copy of those rows. None if it has no row for each token."""
        index, tensor = self.index.to(tensor.device), tensor.detach()
        rows, columns = index // self.batch[1], index % self.batch[1]
        if tensor.shape[:2] == self.batch:
            return tensor[rows, columns][None]
        if self.is_shared(tensor):
            return tensor[0, columns][None]
        is_flat = tensor.dim() > 0 and len(tensor) == self.batch[0] * self.batch[1]
        return tensor[index] if is_flat else None


def any_rows(tensor: torch.Tensor) -> torch.Tensor | None:
    """A copy of some rows of a tensor that is not by token, such as an image's patches."""
    if not tensor.numel():
        return None
    tensor = tensor.reshape(-1, 1) if tensor.dim() < 2 else tensor
    every = torch.ones(tensor.shape[:-1].numel(), dtype=torch.bool)
    index = rows_among(every, every, [], random.Random(len(every))).to(tensor.device)
    return tensor.detach()[torch.unravel_index(index, tensor.shape[:-1])][None]


def is_plain_text(named: Mapping[str, object]) -> bool:
    """Whether the twin could be called on any of its tokens alone."""
    positions = named.get("position_ids")
    return is_text(named) and not (isinstance(positions, torch.Tensor) and positions.dim() > 2)


def select(named: Mapping[str, object], number: int, by_token: bool) -> tuple[Selection, Selection]:
    """Rows, for the code that takes each token alone; and a document, for the code that mixes
    them. `number` counts the passes that were sampled before."""
    layout, tokens = layout_of(named), Tokens.of(named)
    spans = [row * layout.ids.shape[1] + columns for row, columns in layout.spans() if len(columns)]
    positions = _positions(named, layout)
    if tokens is None or not spans or (layout.sees_next.any() and by_token):
        raise NotByToken("its batch is not made of causal documents")
    if not by_token and is_text(named) and len(spans) > len(layout.ids):
        raise CannotSample("its rows are packed, and its code does not take each token alone")
    for span in spans if by_token else ():
        follows = span[0] % layout.ids.shape[1] > 0 and layout.real.flatten()[span[0] - 1]
        if (span.diff() != 1).any() or (
            follows and positions[span[0]] == positions[span[0] - 1] + 1
        ):
            raise CannotSample("a document has a gap, or goes on from another's positions")

    targets = declared_targets(named)
    counted = layout.real.clone() if targets is None else (targets != IGNORED) & layout.real
    counted[:, -1] &= targets is not None
    chance = random.Random(f"{number} {int(layout.ids.sum())}")
    document = _document(spans, counted.flatten(), layout, number)

    def selection(index: torch.Tensor) -> Selection:
        places = tokens.places[:, layout.real.flatten().cumsum(0)[index] - 1]
        own = Tokens((1, len(index)), torch.ones_like(index, dtype=torch.bool), places)
        ids = layout.ids.flatten()[index]
        return Selection(layout.ids.shape, index, ids[None], positions[index][None], own)

    # Rotary angles may depend on the largest position.
    furthest = positions.masked_fill(~layout.real.flatten(), -1).argmax()
    edges = [int(each) for each in (furthest, document[0], document[-1])]
    return selection(rows_among(layout.real, counted, edges, chance)), selection(document)


def _positions(named: Mapping[str, object], layout: Layout) -> torch.Tensor:
    given = named.get("position_ids")
    is_given = isinstance(given, torch.Tensor) and given.dim() < 3
    positions = torch.as_tensor(given).cpu() if is_given else torch.arange(layout.ids.shape[1])
    return positions.expand_as(layout.ids).flatten()


def _document(
    spans: list[torch.Tensor], counted: torch.Tensor, layout: Layout, number: int
) -> torch.Tensor:
    """They take turns, the most telling first: one with a gradient, that a leak from an earlier
    document would reach, and that is long enough to meet a window's end."""
    starts = {int(span[0]) // layout.ids.shape[1]: int(span[0]) for span in reversed(spans)}

    def rank_of(span: torch.Tensor) -> tuple[bool, int, int]:
        return int(span[0]) not in starts.values(), len(span), int(span[0])

    ranked = sorted([each for each in spans if counted[each].any()] or spans, key=rank_of)
    return ranked[-1 - number % len(ranked)]


def rows_among(
    real: torch.Tensor, counted: torch.Tensor, edges: list[int], chance: random.Random
) -> torch.Tensor:
    """Flat indices, in order: the edges, at which kernels go wrong, and others at random. Half of
    those are `counted` in the loss, since the others may get no gradient."""
    every, telling = (each.flatten().nonzero().flatten().tolist() for each in (real, counted))
    rows = {*edges, *every[:1], *every[-1:], *telling[:1], *telling[-1:]}
    rows |= set(chance.sample(telling, min(len(telling), max(ROWS - len(rows), 0) // 2)))
    while len(rows) < min(len(every), ROWS):
        rows.add(chance.choice(every))
    return torch.tensor(sorted(rows), dtype=torch.long)
