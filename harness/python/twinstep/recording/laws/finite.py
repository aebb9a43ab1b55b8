"""Traces a value that is not finite to its first module and example."""

from dataclasses import replace
from typing import NamedTuple, cast

import torch

from ...capture.evidence import Backward, Use
from ...support import models
from ...support.call_sites import definition_of
from ...trace.findings import Law
from .probe import first_to_begin, probing, watch_crossings


class _Found(NamedTuple):
    what: str
    example: int | None = None

    def __str__(self) -> str:
        return self.what + ("" if self.example is None else f", first in example {self.example}")


def _first_example(tensor: torch.Tensor, examples: int, is_gradient: bool) -> _Found | None:
    """Minus infinity is how masks are written."""
    wrong = ~tensor.isfinite() if is_gradient else tensor.isnan() | tensor.isposinf()
    if not wrong.any():
        return None
    what = "a NaN" if tensor.isnan().any() else "an infinity"
    if not tensor.dim() or len(tensor) % examples:
        return _Found(what)
    return _Found(what, int(wrong.reshape(examples, -1).any(1).long().argmax()))


def _law(where: str, found: _Found, direction: str = "forward") -> Law:
    stage = "loss" if direction == "forward" else "gradient"
    hint = f"{where} holds {found}"
    return Law("not-finite", stage, "values", hint, 1, direction=direction, example=found.example)  # type: ignore[arg-type]


def origin_in_pass(use: Use) -> Law | None:
    module: torch.nn.Module = use.module
    arguments = dict(models.tensors_in(use.named))
    examples = next((len(each) for each in arguments.values() if each.dim() and len(each)), 1)

    def in_values(tensor: torch.Tensor) -> _Found | None:
        return _first_example(tensor, examples, is_gradient=False)

    def in_gradients(tensor: torch.Tensor) -> _Found | None:
        return _first_example(tensor, examples, is_gradient=True)

    for name, each in arguments.items():
        if each.is_floating_point() and (found := in_values(each)) and not use.derived:
            return _law(f"the model's argument {name}", found)
    with probing(module, use) as forward:
        crossings = watch_crossings(module, in_values, in_gradients)
        outputs = forward(use.args, use.kwargs)
        culprit, direction = first_to_begin(crossings, "forward"), "forward"
        given = {
            key: each for key, each in use.cotangents.items() if each.numel() and key in outputs
        }
        if culprit is None and (
            found := next(filter(None, map(in_gradients, given.values())), None)
        ):
            return _law("the model's outputs are finite, and the loss's gradient", found)
        if use.known is not None and (key := models.logits_key(outputs)):
            given = {key: torch.ones_like(outputs[key]).cumsum(-1).sin()}  # any finite one will do
        if culprit is None and given:
            torch.autograd.backward([outputs[key] for key in given], list(given.values()))
            culprit, direction = first_to_begin(crossings, "backward"), "backward"
    if culprit is None:
        return None
    what = "output" if direction == "forward" else "input's gradient"
    found = cast(_Found, culprit.begins(direction))
    law = _law(f"it is given finite values, and its {what}", found, direction)
    return replace(law, module=culprit.path, site=definition_of(culprit.module))


def origin_of_what_is_not_finite(backward: Backward) -> list[Law]:
    """Before the weights change. Examples are counted from 0, within their micro-batch."""
    return [each for each in map(origin_in_pass, backward.uses) if each is not None][:1]
