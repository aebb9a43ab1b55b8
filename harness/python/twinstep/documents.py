"""Splits a padded or packed batch back into its documents."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch

IGNORED = -100


def split_batch(batch: Mapping[str, Any]) -> list[dict[str, list[int]]]:
    """The documents of `input_ids` [rows, length], with their `labels` or `shift_labels`.

    Padding is where `attention_mask` is 0. A document begins wherever anything says so: a position
    that does not follow the last, `cu_seq_lens_q`, a new number in the mask, or a 4D mask that
    hides the token before.
    """
    ids = torch.atleast_2d(torch.as_tensor(batch["input_ids"])).cpu()

    def field(name: str) -> Any:
        return None if batch.get(name) is None else torch.as_tensor(batch[name]).cpu()

    real = torch.ones_like(ids, dtype=torch.bool)
    begins = torch.zeros_like(real)
    if (mask := field("attention_mask")) is not None and mask.dim() == 4:
        visible = mask[:, 0] == 0 if mask.is_floating_point() else mask[:, 0].bool()
        real = visible.diagonal(0, 1, 2).expand_as(ids)
        begins[:, 1:] |= ~visible.diagonal(-1, 1, 2)
    elif mask is not None:
        segments = mask.long().reshape(ids.shape)
        real = segments != 0
        begins[:, 1:] |= segments.diff() > 0
    if (positions := field("position_ids")) is not None:
        begins[:, 1:] |= torch.atleast_2d(positions).diff() != 1
    if (bounds := field("cu_seq_lens_q")) is not None:
        begins.view(-1)[bounds[bounds < ids.numel()].long()] = True

    shifted = field("shift_labels")
    labels = (field("labels") if shifted is None else shifted).reshape(ids.shape)
    documents = []
    for row in range(len(ids)):
        tokens, row_labels = ids[row][real[row]].tolist(), labels[row][real[row]].tolist()
        cuts = sorted({0, len(tokens), *begins[row][real[row]].nonzero().flatten().tolist()})
        for begin, end in pairwise(cuts):
            own_tokens, own_labels = tokens[begin:end], row_labels[begin:end]
            if shifted is not None:
                own_labels = [IGNORED, *own_labels]
                # The last target is a token that no input holds, unless it is another document's.
                last = own_labels.pop()
                if last != IGNORED and end == len(tokens):
                    own_tokens, own_labels = [*own_tokens, last], [*own_labels, last]
            # Without a mask, padding poses as documents: of one token, repeated, with no label.
            if len(set(own_tokens)) > 1 or set(own_labels) != {IGNORED}:
                documents.append({"input_ids": own_tokens, "labels": own_labels})
    return documents
