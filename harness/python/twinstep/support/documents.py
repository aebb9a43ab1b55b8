"""Splits a padded or packed batch back into its documents."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from .draws import Draws
from .models import tensors_in

IGNORED = -100
_TEXT_ARGUMENTS = {
    *("input_ids", "labels", "shift_labels", "attention_mask", "position_ids", "cache_position"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
    "num_items_in_batch",
}


def is_text(batch: Mapping[str, object]) -> bool:
    others = {key: each for key, each in batch.items() if key not in _TEXT_ARGUMENTS}
    return torch.is_tensor(batch.get("input_ids")) and not list(tensors_in(others))


@dataclass(frozen=True)
class Layout:
    """Of `input_ids` [rows, length]."""

    ids: torch.Tensor
    real: torch.Tensor  # not padding
    begins: torch.Tensor  # a document begins here, if not at the row's first real token
    sees_next: torch.Tensor  # a 4D mask shows this position the next one

    def spans(self) -> list[tuple[int, torch.Tensor]]:
        """Each document's row, and its positions there."""
        spans = []
        for row, real in enumerate(self.real):
            positions = real.nonzero().flatten()
            cuts = sorted({0, len(positions), *self.begins[row][real].nonzero().flatten().tolist()})
            spans += [(row, positions[begin:end]) for begin, end in pairwise(cuts)]
        return spans

    def is_left_padded(self) -> bool:
        return bool((self.real[:, 1:] & ~self.real[:, :-1]).any())


def _field(batch: Mapping[str, object], name: str) -> torch.Tensor | None:
    value = batch.get(name)
    if isinstance(value, Mapping):  # a mask for each kind of layer
        value = value.get("full_attention", next(iter(value.values()), None))
    return (
        torch.as_tensor(value).cpu()
        if isinstance(value, list) or hasattr(value, "tolist")
        else None
    )


def with_dense_mask(batch: Mapping[str, object]) -> dict[str, object]:
    """A BlockMask of FlexAttention becomes the 4D mask that plain attention adds to its scores."""
    mask: Any = batch.get("attention_mask")
    if type(mask).__name__ != "BlockMask":
        return dict(batch)
    from torch.nn.attention.flex_attention import create_mask

    visible = create_mask(mask.mask_mod, *mask.shape, device=mask.kv_indices.device)
    dense = torch.zeros_like(visible, dtype=torch.bfloat16).masked_fill_(~visible, -(2**15))
    return {**batch, "attention_mask": dense}


def layout_of(batch: Mapping[str, object]) -> Layout:
    """Padding is where `attention_mask` is 0. A document begins wherever anything says so: a
    position that does not follow the last, `cu_seq_lens_q`, a new number in the mask, or a 4D mask
    that hides the token before."""
    ids = torch.atleast_2d(_field(batch, "input_ids"))
    real = torch.ones_like(ids, dtype=torch.bool)
    begins, sees_next = torch.zeros_like(real), torch.zeros_like(real)
    if (mask := _field(batch, "attention_mask")) is not None and mask.dim() == 4:
        visible = mask[:, 0] == 0 if mask.is_floating_point() else mask[:, 0].bool()
        visible = visible[..., : ids.shape[1]].expand(*ids.shape, -1)
        real = visible.diagonal(0, 1, 2)
        begins[:, 1:] |= ~visible.diagonal(-1, 1, 2)
        sees_next[:, :-1] = visible.diagonal(1, 1, 2) & real[:, :-1]
    elif mask is not None:
        segments = mask.long().reshape(ids.shape)
        real = segments != 0
        begins[:, 1:] |= segments.diff() > 0
    positions = _field(batch, "position_ids")
    if positions is not None and positions.dim() == 3:  # an image's three axes, after the text's
        positions = positions[0] if len(positions) == 4 else None
    if positions is not None:
        begins[:, 1:] |= torch.atleast_2d(positions).diff() != 1
    if (bounds := _field(batch, "cu_seq_lens_q")) is not None:
        begins.view(-1)[bounds[bounds < ids.numel()].long()] = True
    return Layout(ids, real, begins, sees_next)


def shifted(labels: torch.Tensor) -> torch.Tensor:
    """From labels that are aligned with the inputs, what each position is to predict."""
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED)


def declared_targets(batch: Mapping[str, object]) -> torch.Tensor | None:
    """[rows, length], from `shift_labels` or `labels`; None if those do not fit `input_ids`."""
    ids, given = _field(batch, "input_ids"), _field(batch, "shift_labels")
    labels = _field(batch, "labels") if given is None else given
    if ids is None or labels is None or labels.numel() != ids.numel():
        return None
    labels = labels.reshape(torch.atleast_2d(ids).shape).long()
    return shifted(labels) if given is None else labels


@dataclass(frozen=True)
class Place:
    """Of an example in a batch of `rows` by `length`. One that is no text has no positions."""

    rows: int
    length: int
    row: int
    positions: torch.Tensor | None = None


@dataclass(frozen=True)
class Piece:
    """One document of a batch. Position i predicts `targets[i]`."""

    ids: torch.Tensor
    targets: torch.Tensor
    weights: torch.Tensor  # of the targets in the loss
    first_label: int  # which nothing predicts
    logits: torch.Tensor | None = None  # the subject's own
    draws: Draws | None = None  # of the pass that it was in,
    place: Place | None = None  # and where it was there

    def document(self) -> dict[str, list[int]]:
        tokens, labels = self.ids.tolist(), [self.first_label, *self.targets.tolist()]
        # The last target is a token that no input holds.
        if labels[-1] == IGNORED:
            return {"input_ids": tokens, "labels": labels[:-1]}
        return {"input_ids": [*tokens, labels[-1]], "labels": labels}


def split_batch(
    batch: Mapping[str, object],
    targets: torch.Tensor,
    weights: torch.Tensor | None = None,
    logits: torch.Tensor | None = None,
    draws: Draws | None = None,
) -> list[Piece]:
    """`targets` and `weights` are [rows, length]."""
    layout = layout_of(batch)
    weights = torch.ones_like(targets, dtype=torch.float64) if weights is None else weights
    labels = _field(batch, "labels") if batch.get("shift_labels") is None else None
    if labels is not None and labels.numel() != layout.ids.numel():
        labels = None
    pieces = []
    for row, positions in layout.spans():
        if len(positions) == 0:
            continue
        ids, own = layout.ids[row, positions], targets[row, positions]
        # A document's last position has no target in the next document, nor in masked padding
        # that the labels failed to leave out.
        later = layout.real[row, positions[-1] + 1 :]
        if later.any() or (len(later) > 0 and labels is not None):
            own[-1] = IGNORED
        first = (
            IGNORED if labels is None else int(labels.reshape(layout.ids.shape)[row, positions[0]])
        )
        # Without a mask, padding poses as documents: of one token, repeated, with no label.
        if len(ids.unique()) > 1 or (own != IGNORED).any() or first != IGNORED:
            own_logits = None if logits is None else logits[row, positions]
            own_weights = weights[row, positions] * (own != IGNORED)
            place = Place(len(layout.ids), layout.ids.shape[1], row, positions)
            pieces.append(Piece(ids, own, own_weights, first, own_logits, draws, place))
    return pieces
