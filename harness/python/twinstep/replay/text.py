"""Passes over text: whether their documents can be run one at a time, and what looks wrong."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..capture.cross_entropy import Known
from ..capture.evidence import Backward, Use
from ..capture.options import Weighting
from ..support import models
from ..support.documents import (
    IGNORED,
    Layout,
    Piece,
    declared_targets,
    is_text,
    layout_of,
    split_batch,
)

REPEATED_WHOLE = (
    "packed rows were repeated whole, so a leak between their documents was not looked for"
)
_FEWEST_TARGETS = 9  # that may not all be some other token by chance


def batch_of(use: Use) -> dict[str, Any]:
    """Its arguments, where a model of the user's own calls its first one something else."""
    return {"input_ids": next(iter(use.named.values()), None)} | use.named


def _is_text(use: Use) -> bool:
    return is_text(use.named)


def labelled_pieces(uses: Sequence[Use]) -> list[Piece]:
    """The documents as the calls' own labels have them."""
    pieces = []
    for use in filter(_is_text, uses):
        if (targets := declared_targets(use.named)) is not None:
            pieces += split_batch(use.named, targets)
    return pieces


def _layout(use: Use, targets: torch.Tensor) -> Layout | None:
    ids = batch_of(use)["input_ids"]
    fits = torch.is_tensor(ids) and ids.dim() == 2 and ids.shape == targets.shape
    return layout_of(batch_of(use)) if fits and not ids.is_floating_point() else None


def examples_in_call(use: Use) -> int:
    """Its documents, or else the rows of its first argument."""
    ids = use.named.get("input_ids")
    if _is_text(use) and isinstance(ids, torch.Tensor) and ids.dim() == 2:
        return len(layout_of(use.named).spans())
    return next((len(each) for _, each in models.tensors_in(use.named) if each.dim()), 1)


def miscounts(backward: Backward, weighting: Weighting) -> dict[str, float]:
    """What a loop may divide by when it means the targets."""
    counts: Counter[str] = Counter()
    for use in backward.uses if weighting == "token" and not backward.preference else ():
        if use.known is None:
            continue
        chosen, labels = use.known.chosen, use.named.get("labels")
        targets, rows, tokens = int(chosen.sum()), len(chosen), chosen.numel()
        if (layout := _layout(use, chosen)) is not None:
            tokens, rows = int(layout.real.sum()), len(layout.spans())
        unshifted = (
            int((labels != IGNORED).sum()) if isinstance(labels, torch.Tensor) else targets + rows
        )
        counts.update(
            {
                "labels before the shift": unshifted,
                "targets less one for each document": targets - rows,
                "tokens, masked ones too": tokens,
                "tokens after the shift": tokens - rows,
                "positions, padding too": chosen.numel(),
                "positions after the shift": chosen.numel() - len(chosen),
            }
            if chosen.dim() > 1
            else {}
        )
    return dict(+counts)  # nothing is divided by 0, and under it any weights would look even


def is_packed(use: Use) -> bool:
    layout = _layout(use, use.known.targets) if use.known is not None and _is_text(use) else None
    return layout is not None and len(layout.spans()) > len(layout.ids)


def splits(use: Use, targets: torch.Tensor, model: torch.nn.Module, has_logits: bool) -> bool:
    """Whether the batch must give what its documents give one at a time."""
    layout = _layout(use, targets)
    if layout is None or use.module != "" or use.head == "inner" or use.balance_weight:
        return False
    chosen = targets != IGNORED
    if models.is_from_transformers(model):
        causal = models.is_causal_language_model(model)
    else:
        causal = bool((targets[:, :-1] == layout.ids[:, 1:])[chosen[:, :-1]].all())
    if not has_logits and not (causal and _is_text(use)):
        return False

    config = vars(model.config) if models.is_from_transformers(model) else {}
    if any("expert" in key and type(n) is int and n > 1 for key, n in config.items()):
        # In 16 bits a near tie between experts would often fall the other way.
        narrow = use.autocast or any(each.dtype in models.NARROW for each in model.parameters())
        if narrow or use.logits is not None or not is_packed(use):
            return False
    if layout.sees_next.any() and not (layout.sees_next & chosen).any():
        return False  # a prompt that attends both ways
    if layout.is_left_padded():
        relative = use.named.get("position_ids") is not None or any("rope" in key for key in config)
        return relative and not (chosen & ~layout.real).any()
    return True


def warnings_about_targets(heads: Sequence[Use], model: torch.nn.Module) -> Iterator[str]:
    causal = models.is_causal_language_model(model)
    if causal:
        yield from _about_boundaries(heads)
    if causal or not models.is_from_transformers(model):
        yield from _about_the_shift(heads)
    elif (padding := getattr(model.config, "pad_token_id", None)) is not None:
        yield from _about_padding_tokens(heads, padding, model.config.is_encoder_decoder)


def _with_layouts(heads: Sequence[Use]) -> Iterator[tuple[Known, Layout]]:
    for use in heads:
        if use.known is not None and (layout := _layout(use, use.known.targets)) is not None:
            yield use.known, layout


def _about_boundaries(heads: Sequence[Use]) -> Iterator[str]:
    for known, layout in _with_layouts(heads):
        here, there = layout.real[:, :-1], layout.real[:, 1:]
        for wrong, what in (
            (~there, "some targets are padding"),
            (~here & there, "a left-padded row's first token is predicted from padding"),
            (here & layout.begins[:, 1:], "a document's first token is predicted from another"),
        ):
            if (known.chosen[:, :-1] & wrong).any():
                yield f"{what}; give those the label -100"


def _about_the_shift(heads: Sequence[Use]) -> Iterator[str]:
    matches: Counter[int] = Counter()  # by how far ahead the input equals the target
    total = 0
    for known, layout in _with_layouts(heads):
        inner = known.chosen[:, :-2]
        total += int(inner.sum())
        for ahead in range(3):
            matches[ahead] += int(
                (known.targets == layout.ids.roll(-ahead, 1))[:, :-2][inner].sum()
            )
    if total >= _FEWEST_TARGETS and total > matches[1]:
        if matches[0] == total:
            yield "each position's target is its own input token: the labels were not shifted"
        if matches[2] == total:
            yield "each position's target is two tokens ahead: the labels were shifted twice"


def _about_padding_tokens(heads: Sequence[Use], padding: int, writes_text: bool) -> Iterator[str]:
    """Of a model that attends both ways, or has an encoder."""

    def ends_in_padding(rows: torch.Tensor) -> bool:
        return (
            rows.dim() == 2 and rows.shape[1] > 2 and bool((rows[:, -2:] == padding).all(1).any())
        )

    for use in filter(_is_text, heads):
        if use.named.get("attention_mask") is None and ends_in_padding(use.named["input_ids"]):
            yield "rows end in padding, and there is no attention_mask"
        if use.known is not None and writes_text and ends_in_padding(use.known.targets):
            yield "some targets are the padding token; give those the label -100"
