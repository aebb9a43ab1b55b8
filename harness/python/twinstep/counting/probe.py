"""One forward pass of a model without weights, on one document, and what a step on it costs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch._ops import OperatorBase
from transformers import masking_utils

from .library_model import LibraryModel
from .operators import cost_of
from .tally import Attention, Product, Rule, Tally, head_of, tensors_among
from .weightless import Weightless


@dataclass(frozen=True)
class Probe:
    """Multiply-adds, forward and backward."""

    length: int
    executed: int
    per_target: int
    per_pair: dict[Attention, Fraction]  # summed over the layers that attend alike
    rest: int  # of what is needed
    met: Counter[torch.Tensor]  # elements of each parameter, as often as a token meets them
    # Bytes that are kept for backward.
    saved_in_blocks: int
    saved_elsewhere: int
    uncounted: set[str]


class _PassTally(Tally):
    def __init__(self, model: LibraryModel, length: int) -> None:
        super().__init__()
        self.products: list[Product] = []
        self.met: Counter[torch.Tensor] = Counter()
        self.saved = {False: 0, True: 0}  # by whether it was within a block
        self.in_block = False
        self._length = length
        self._owners = {each.untyped_storage(): each for each in model.whole.parameters()}
        self._kept: set[torch.UntypedStorage] = set(self._owners)

    def on_product(self, product: Product) -> None:
        self.products.append(product)

    def on_operator(self, operator: OperatorBase, args: Sequence[object], result: object) -> None:
        if operator.is_view or not any(each.numel() for each in tensors_among(result)):
            return
        for piece in tensors_among(args):
            if (owner := self._owners.get(piece.untyped_storage())) is not None:
                cost = cost_of(operator, args, result)
                by_token = 0 if cost is None else cost.multiply_adds // self._length
                self.met[owner] += max(piece.numel(), by_token)

    def keep(self, tensor: torch.Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._kept:
            self._kept.add(storage)
            self.saved[self.in_block] += storage.nbytes()


def _nodes_under(outputs: Iterator[torch.Tensor]) -> set[int]:
    """The sequence numbers of those that backward would run."""
    waiting = [each.grad_fn for each in outputs if each.grad_fn is not None]
    seen = set(waiting)
    while waiting:
        below = {each for each, _ in waiting.pop().next_functions if each is not None} - seen
        seen |= below
        waiting += below
    return {each._sequence_nr() for each in seen}


def _mark_masks(stack: ExitStack, tally: Tally) -> None:
    makers = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    make = makers["eager"]

    def make_and_mark(mask_function: Rule, **rest: object) -> torch.Tensor | None:
        mask = make(mask_function=mask_function, **rest)
        if mask is not None:
            tally.mark_mask(mask, mask_function)
        return mask

    makers["eager"] = make_and_mark
    stack.callback(makers.__delitem__, "eager")


def probe(model: LibraryModel, length: int, weightless: Weightless) -> Probe:
    config, tally = model.config, _PassTally(model, length)
    vocabulary = model.whole.get_input_embeddings().weight.shape[0]
    # No token is padding, or stands for an image.
    special = {
        each
        for settings in (config, model.whole.config)
        for key, each in vars(settings).items()
        if "token" in key and isinstance(each, int)
    }
    token = min({*range(len(special) + 1)} - special) % vocabulary
    inputs = {"input_ids": torch.full((1, length), token), "use_cache": False}
    if model.whole.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with ExitStack() as stack:
        _mark_masks(stack, tally)
        for block in model.blocks:
            enter = block.register_forward_pre_hook(lambda *_: setattr(tally, "in_block", True))
            leave = block.register_forward_hook(lambda *_: setattr(tally, "in_block", False))
            stack.enter_context(enter)
            stack.enter_context(leave)
        saving = torch.autograd.graph.saved_tensors_hooks(tally.keep, lambda _: torch.empty(0))
        with weightless, tally, saving:
            output = model.whole(**inputs)[0]
    tally.keep(output)

    nodes = _nodes_under(tensors_among(output))
    costs = {
        each: each.forward * (1 + each.gradients * (each.node in nodes)) for each in tally.products
    }
    head = set() if model.head() is None else set(head_of(tally.products, output.shape[-1]))
    per_pair: dict[Attention, Fraction] = {}
    rest = 0
    for product, cost in costs.items():
        attention = product.attention
        if attention is not None and attention.queries == length <= attention.keys:
            share = Fraction(cost, attention.queries * attention.keys)
            per_pair[attention] = per_pair.get(attention, 0) + share
        elif product not in head and not product.is_outer:
            rest += cost
    return Probe(
        length,
        sum(costs.values()),
        sum(costs[each] for each in head) // length,
        per_pair,
        rest,
        tally.met,
        tally.saved[True],
        tally.saved[False],
        tally.uncounted,
    )
