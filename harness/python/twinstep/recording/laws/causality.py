"""Under a next-token loss no output depends on a later target, or on another document.

One backward pass from a document's outputs up to some position must leave exactly nothing in the
embeddings of those tokens. Tokens that are no targets, such as a prefix's, may be seen both ways.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ...capture.evidence import Use
from ...replay.text import batch_of
from ...support import models
from ...support.call_sites import definition_of
from ...support.documents import IGNORED, is_text, split_batch
from ...support.formats import roundoff
from ...trace.findings import Law
from .probe import first_to_begin, probing, watch_crossings

_FEWEST_TARGETS = 4  # of different tokens, which cannot all be the next input by chance
_SAMPLED_TOKENS = 64


@dataclass(frozen=True)
class _Text:
    """A pass that predicts the next token. Its tensors are [rows, length], like those of a _Cut."""

    ids: torch.Tensor
    chosen: torch.Tensor  # the positions that have a target
    documents: list[torch.Tensor]  # a mask of each
    by_columns: bool  # the model takes them as [length, rows]

    def by_token(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """[rows, length, the rest]."""
        shape = self.ids.T.shape if self.by_columns else self.ids.shape
        if tensor.shape[:2] != shape and tensor.shape[:1] != (shape.numel(),):
            return None
        rows = tensor.reshape(*shape, -1)
        return rows.transpose(0, 1) if self.by_columns else rows


@dataclass(frozen=True)
class _Cut:
    outputs: torch.Tensor  # that backward starts from
    hidden: dict[str, torch.Tensor]  # by cause, the tokens that it must not reach


def _text_of(use: Use) -> _Text | None:
    assert use.known is not None
    targets, batch = use.known.targets, batch_of(use)
    arguments = (each.cpu() for _, each in models.tensors_in(use.named) if each.dim() == 2)
    for given in (each for each in arguments if each.numel() == targets.numel()):
        for by_columns in (False, True):
            ids, own = (each.T if by_columns else each for each in (given, targets.view_as(given)))
            inner = (own != IGNORED)[:, :-1]
            told = own[:, :-1][inner]
            if len(told.unique()) < _FEWEST_TARGETS or not (told == ids[:, 1:][inner]).all():
                continue
            is_first = torch.is_tensor(batch["input_ids"]) and given.equal(batch["input_ids"].cpu())
            layout = batch if is_first and not by_columns else {"input_ids": ids}
            documents = []
            for place in (each.place for each in split_batch(layout, own.clone()) if each.place):
                documents.append(torch.zeros_like(ids, dtype=torch.bool))
                documents[-1][place.row, place.positions] = True
            return _Text(ids, own != IGNORED, documents, by_columns)
    return None


def _cuts_of(text: _Text, count: int, chance: random.Random) -> Iterator[_Cut]:
    """The last document comes first, since a leak from an earlier one would reach it."""
    is_target = text.chosen.roll(1, 1).index_fill(1, torch.tensor(0), False)
    useful = [each for each in text.documents if (each & text.chosen).any()]
    every = torch.stack(text.documents).any(0)
    for number in range(count if useful else 0):
        document = chance.choice(useful) if number else useful[-1]
        columns = (document & text.chosen).nonzero()[:, 1].tolist()
        last = (
            chance.choice(columns[:-1] or columns) if number else columns[(len(columns) - 1) // 2]
        )
        is_later = torch.arange(text.ids.shape[1]) > last
        hidden = {
            "sees-future": document & is_target & is_later,
            "crosses-documents": every & ~document,
        }
        yield _Cut(document & text.chosen & ~is_later, hidden)


def _alone(use: Use, text: _Text) -> tuple[Use, _Text]:
    """A large model gets one document's first targets. Its twin has judged the batch's masks."""
    document = max(text.documents, key=lambda each: int((each & text.chosen).sum()))
    ids, chosen = text.ids[document], text.chosen[document]
    begin = max(int(chosen.long().argmax()) - _SAMPLED_TOKENS // 2, 0)
    ids, chosen = (each[None, begin : begin + _SAMPLED_TOKENS] for each in (ids, chosen))
    kwargs = {"input_ids": ids, "use_cache": False}
    short = _Text(ids, chosen, [torch.ones_like(chosen)], by_columns=False)
    return replace(use, args=(), kwargs=kwargs), short


def _reached(module: torch.nn.Module, use: Use, text: _Text, cut: _Cut, placed: bool) -> list[Law]:
    """With `placed`, each names the module in which the leak is."""
    leaves: list[torch.Tensor] = []

    def cut_off(_: object, arguments: tuple[torch.Tensor, ...], output: torch.Tensor) -> object:
        ids = text.by_token(arguments[0]) if any(map(torch.is_tensor, arguments[:1])) else None
        if ids is None or not ids[..., 0].cpu().equal(text.ids):
            return output
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    def leak_in(gradient: torch.Tensor) -> object:
        rows = text.by_token(gradient)
        forbidden = torch.stack(list(cut.hidden.values())).any(0).to(gradient.device)
        return True if rows is not None and rows[forbidden].any() else None

    with probing(module, use) as forward:
        module.requires_grad_(False)
        for each in (one for one in module.modules() if isinstance(one, torch.nn.Embedding)):
            each.register_forward_hook(cut_off)
        crossings = watch_crossings(module, lambda _: None, leak_in) if placed else []
        outputs = forward(use.args, use.kwargs)
        key = models.logits_key(outputs) if "log_probs" not in outputs else "log_probs"
        found = outputs.get(key or "")
        if found is not None and key == "log_probs":
            found = torch.nn.functional.pad(found, (0, text.ids.shape[1] - found.shape[1]))
        if not leaves or found is None or (rows := text.by_token(found)) is None:
            return []
        rows = rows[cut.outputs.to(rows.device)]
        rows.backward(torch.arange(rows.numel(), device=rows.device).view_as(rows).sin().to(rows))
    gradients = (text.by_token(each.grad) for each in leaves if each.grad is not None)
    squares = sum(each.double().square().sum(-1).cpu() for each in gradients if each is not None)
    size = math.sqrt(float(torch.as_tensor(squares).sum()))
    if not 0 < size < math.inf:
        return []
    # A transform, or a maximum that is taken before the mask, cancels only to within its rounding.
    unit = roundoff(torch.float32) if use.autocast is None else roundoff(use.autocast)
    unit = max(unit, roundoff(leaves[0].dtype))
    laws = [
        _law(cause, squares * hidden, cut, noise=unit * size, size=size)
        for cause, hidden in cut.hidden.items()
    ]
    if (culprit := first_to_begin(crossings, "backward")) is None:
        return laws
    return [replace(e, module=culprit.path, site=definition_of(culprit.module)) for e in laws]


def _law(cause: str, squares: torch.Tensor, cut: _Cut, noise: float, size: float) -> Law:
    row, last = cut.outputs.nonzero()[-1].tolist()
    other, position = divmod(int(squares.argmax()), squares.shape[1])
    whose = (
        "a target that they come before"
        if cause == "sees-future"
        else f"which is of another document, in row {other}"
    )
    hint = f"the outputs of row {row} up to position {last} depend on position {position}, {whose}"
    error = math.sqrt(float(squares.sum()))
    return Law(cause, "loss", "dependence on hidden tokens", hint, error, noise, size)


def leaks(model: torch.nn.Module, uses: Sequence[Use], step: int, sampled: bool) -> list[Law]:
    """Weights that start at zero may hide a leak, so a small model is asked in each step."""
    known = [each for each in uses if each.known is not None and each.head != "inner"]
    if not known or (sampled and (step > 0 or not is_text(known[0].named))):
        return []
    use = known[step % len(known)]
    if use.derived or (text := _text_of(use)) is None or not text.documents:
        return []
    module = model.get_submodule(use.module)
    use, text = _alone(use, text) if sampled else (_with_logits(use), text)
    for cut in _cuts_of(text, 1 if sampled else 2, random.Random(step)):
        if any(each.error > each.noise for each in _reached(module, use, text, cut, placed=False)):
            return _reached(module, use, text, cut, placed=True)
    return []


def _with_logits(use: Use) -> Use:
    """A kernel that fuses the loss with the head runs only if there are labels."""
    kwargs: Mapping[str, object] = use.kwargs
    return replace(use, kwargs={**kwargs, "labels": None}) if use.head == "fused" else use
