"""Cuts the hand-written kernel of a known loss down to a size that finite differences can afford.

The formula of a loss is read from its gradient. So a backward that drops a term looks like another
formula, whose loss may be within rounding. A few tokens of the kernel's input show that as well as
all do. The rest of its gradient, a head's for one, is held against the formula.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from ...capture.modules.functions import FunctionCall
from .differences import widest

TOKENS = 32


def loss_kernels(calls: Iterable[FunctionCall]) -> list[FunctionCall]:
    """One call from each line that gives at most a number a token. Only its input is tracked."""
    kernels: dict[tuple[type, str], FunctionCall] = {}
    for call in calls:
        index = next((i for i, is_weight in call.tracked.items() if not is_weight), None)
        given = [each for each in call.cotangents if each is not None]
        if index is None or not any(each.any() for each in given):
            continue
        if all(each.numel() <= call.args[index].shape[:-1].numel() for each in given):
            kernel = replace(call, tracked={index: False}, tokens=None)
            kernels.setdefault((call.function, call.site), kernel)
    return [_smallest(each) for each in kernels.values()]


def _smallest(call: FunctionCall) -> FunctionCall:
    """A kernel may refuse so few tokens, or give them no gradient, which would show nothing."""
    (index,) = call.tracked
    few = _on_few_tokens(call, index)
    if few is call:
        return call
    try:
        gradient = widest(few).gradients[index]
    except Exception:  # the user's code may raise anything
        return call
    return few if gradient is not None and gradient.any() else call


def _on_few_tokens(call: FunctionCall, index: int) -> FunctionCall:
    """They are neighbours, since a kernel may shift its targets. Any integers but the targets might
    count or index the tokens, so a call with others stays whole."""
    shape = call.args[index].shape[:-1]  # [..., tokens]
    tensors = [each for each in call.args if torch.is_tensor(each) and each.dim()]
    targets = [each for each in tensors if not each.is_floating_point()]
    of_tokens = [each for each in call.cotangents if each is not None and each.numel() > 1]
    if not targets or any(each.shape != shape for each in targets + of_tokens):
        return call

    counts = torch.stack([targets[0] >= 0, *(each != 0 for each in of_tokens)]).all(0)
    width = min(TOKENS, shape[-1])
    windows = counts.unfold(-1, width, 1).sum(-1)
    *row, start = map(int, torch.unravel_index(windows.argmax(), windows.shape))
    fullest = (*(slice(each, each + 1) for each in row), slice(start, start + width))
    args = [
        each[fullest] if i == index or (torch.is_tensor(each) and each.shape == shape) else each
        for i, each in enumerate(call.args)
    ]
    cotangents = [
        each[fullest] if each is not None and each.numel() > 1 else each for each in call.cotangents
    ]
    return replace(call, args=args, cotangents=cotangents)
