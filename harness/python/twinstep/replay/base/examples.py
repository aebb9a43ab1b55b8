"""What a step fed to the model, in a form that can be compared between two scripts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ...capture.shares import Share
from ...support import models
from ...support.documents import IGNORED, declared_targets, split_batch


def text_batch(named: Mapping[str, Any]) -> dict[str, Any] | None:
    """A call's arguments, with its tokens under `input_ids` whatever it calls them."""
    ids = named.get("input_ids")
    if ids is None:
        ids = next((each for _, each in models.tensors_in(named)), None)
    fits = (
        isinstance(ids, torch.Tensor)
        and ids.dim() in (1, 2)
        and ids.dtype in (torch.int32, torch.int64)
    )
    if not fits:
        return None
    mask, positions = named.get("attention_mask"), named.get("position_ids")
    batch = dict(named) | {"input_ids": ids}
    if torch.is_tensor(mask) and mask.dim() != 4 and mask.numel() != ids.numel():  # type: ignore[union-attr]
        del batch["attention_mask"]
    if torch.is_tensor(positions) and positions.dim() > 2:  # type: ignore[union-attr]
        del batch["position_ids"]
    return batch


def examples_in(named: Mapping[str, object]) -> Iterator[dict[str, Any]]:
    """Documents without their padding; or else a sketch of each row of the first argument."""
    if (batch := text_batch(named)) is not None:
        targets = declared_targets(batch)
        unlabelled = torch.full(torch.atleast_2d(batch["input_ids"]).shape, IGNORED)
        for piece in split_batch(batch, unlabelled if targets is None else targets):
            count = {} if targets is None else {"targets": int((piece.targets != IGNORED).sum())}
            yield {"tokens": piece.ids.tolist()} | count
        return
    first = next((each for _, each in models.tensors_in(named) if each.numel()), None)
    if first is not None and not first.is_complex():
        rows = torch.atleast_2d(first.detach().to_dense().cpu()).flatten(1).double().nan_to_num()
        # Projections on three fixed directions, none longer than 1, and the row's norm.
        angles = torch.arange(1, rows.shape[1] + 1).double()[:, None] * torch.arange(1, 4)
        sketches = rows @ angles.cos() / rows.shape[1] ** 0.5
        for sketch, norm in zip(sketches.tolist(), rows.norm(dim=1).tolist(), strict=True):
            yield {"size": rows.shape[1], "sketch": [norm, *sketch]}


def examples_of(shares: Sequence[Share]) -> list[dict[str, Any]]:
    return [
        example | {"rank": share.rank}
        for share in shares
        for backward in share.backwards
        for use in backward.uses
        if not use.derived
        for example in examples_in(use.named)
    ]


def loss_of(shares: Sequence[Share], loss_scale: float) -> float | None:
    """What the backward passes started from, as a mean over the ranks."""
    values = [backward.value for share in shares for backward in share.backwards]
    return sum(values) / (len(shares) * loss_scale) if values else None
