"""What the products of a script's step were for: its documents, their padding, or recomputation."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise
from os.path import commonprefix
from typing import NamedTuple, TypedDict, cast

import torch
from torch._ops import OperatorBase
from torch.utils._python_dispatch import _disable_current_modes

from ..replay.base.examples import text_batch
from ..support import models
from ..support.documents import IGNORED, declared_targets, shifted, split_batch
from .operators import name_of
from .tally import Product, Tally, head_of


class Work(TypedDict):
    """Of one rank in one step. The first five are multiply-adds."""

    needed: int
    executed: int
    recomputed: int
    packed: int  # what the same code would execute on each document alone
    flattened: int  # and on each pass's documents in one row, under a dense mask
    documents: int
    tokens: int
    targets: int
    slots: int  # tokens and padding
    shared_tokens: int
    uncounted: list[str]


@dataclass(eq=False)
class _Pass:
    """Of a model, with all that its backward runs."""

    first_node: int
    batch: Mapping[str, object] | None = None  # if it is given tokens
    vocabulary: int = 0
    is_trained: bool = False
    targets: torch.Tensor | None = None  # [rows, length]
    products: list[Product] = field(default_factory=list)
    repeated: list[Product] = field(default_factory=list)  # during backward


@dataclass(frozen=True)
class _Text:
    documents: list[list[int]]
    targets: int
    rows: int
    length: int


def _without_padding(ids: list[int], targets: list[int]) -> list[int]:
    """Padding needs no mask at a document's end: one token, repeated, that no loss reads."""
    end = len(ids)
    while end > 1 and ids[end - 1] == ids[-1] and targets[end - 1] == IGNORED:
        if targets[end - 2] == ids[end - 1]:
            break
        end -= 1
    return ids[:end]


def _text_of(batch: Mapping[str, object], targets: torch.Tensor | None) -> _Text:
    ids = torch.atleast_2d(cast(torch.Tensor, batch["input_ids"])).cpu()
    pieces = split_batch(batch, shifted(ids) if targets is None else targets)
    has_mask = batch.get("attention_mask") is not None
    documents = [
        each.ids.tolist()
        if has_mask
        else _without_padding(each.ids.tolist(), each.targets.tolist())
        for each in pieces
    ]
    return _Text(
        documents, sum(int((each.targets != IGNORED).sum()) for each in pieces), *ids.shape
    )


class _Shares(NamedTuple):
    """Of a product's multiply-adds, for the fields of `Work` that have these names."""

    needed: Fraction
    executed: Fraction
    packed: Fraction
    flattened: Fraction


def _shares_of(product: Product, text: _Text | None, is_head: bool) -> _Shares:
    attention, whole = product.attention, Fraction(1)
    run = Fraction(attention.share_run) if attention else whole
    if text is None or (attention and not attention.queries == attention.keys == text.length):
        if attention and attention.queries == attention.keys:
            whole = Fraction(attention.pairs_in(attention.keys), attention.keys**2)
        return _Shares(whole, run, run, run)
    lengths = [len(each) for each in text.documents]
    if attention is None:
        real = Fraction(sum(lengths), text.rows * text.length)
        return _Shares(Fraction(0) if is_head else real, run, real, real)
    pair = Fraction(1, text.rows * text.length**2)
    return _Shares(
        pair * sum(map(attention.pairs_in, lengths)),
        run,
        pair * run * sum(each**2 for each in lengths),
        pair * sum(lengths) ** 2,
    )


def _head_needed(head: Sequence[Product], targets: int) -> Fraction:
    """A fused loss takes its gradients in forward, and a chunked one may make the logits twice."""
    if not head:
        return Fraction(0)
    once = head[0].inner * head[0].width
    made = sum(each.forward for each in head if each.width == head[0].width) or 1
    return Fraction(once * targets * sum(each.forward + each.backward for each in head), made)


class StepWork(Tally):
    """Backward's products are charged to the forward product whose node runs them. So a frozen
    weight, and a layer below the first trained one, cost only what they really do."""

    def __init__(self) -> None:
        super().__init__()
        self._passes = [_Pass(0)]
        self._by_node: dict[int, Product] = {}
        self._in_update = 0  # multiply-adds, such as Muon's, which no convention calls needed
        self._modules_open = 0
        torch.nn.modules.module.register_module_forward_pre_hook(self._enter)
        torch.nn.modules.module.register_module_forward_hook(self._leave, always_call=True)

    def _enter(self, *_: object) -> None:
        self._modules_open += 1

    def _leave(self, *_: object) -> None:
        self._modules_open -= 1

    def begin_pass(self, module: torch.nn.Module, named: Mapping[str, object]) -> None:
        """Of a model, or of a wrapper or a part of one."""
        current = _Pass(torch._C._autograd._get_sequence_nr())
        tables = [each for each in module.modules() if isinstance(each, torch.nn.Embedding)]
        with _disable_current_modes():
            if tables and (batch := text_batch(named)) is not None:
                current.batch = models.copied(batch)  # a loader may use its buffers again
                current.vocabulary = tables[0].num_embeddings
                current.targets = declared_targets(batch)
        current.is_trained = torch.is_grad_enabled() and module.training
        if self._modules_open == 1 and torch._C._current_autograd_node() is None:
            self._passes.append(current)
        elif current.batch is not None and not self._passes[-1].products:
            self._passes[-1] = current

    def on_operator(self, operator: OperatorBase, args: Sequence[object], result: object) -> None:
        """Where the model is not given the labels, the loss is."""
        current = self._passes[-1]
        if not name_of(operator).startswith("nll_loss") or "forward" not in name_of(operator):
            return
        if current.batch is None or current.targets is not None:
            return
        rows, length = torch.atleast_2d(cast(torch.Tensor, current.batch["input_ids"])).shape
        given = cast(torch.Tensor, args[1]).cpu()
        if given.numel() in (rows * length, rows * (length - 1)):
            given = given.where(given != args[4], IGNORED).reshape(rows, -1)
            current.targets = torch.nn.functional.pad(
                given, (0, length - given.shape[1]), value=IGNORED
            )

    def on_product(self, product: Product) -> None:
        node = torch._C._current_autograd_node()
        if node is None and len(self._passes) == 1 and not torch.is_grad_enabled():
            self._in_update += product.forward
        elif node is None:
            self._passes[-1].products.append(product)
        elif torch.is_grad_enabled() or self._modules_open > 0:
            self._pass_of(node._sequence_nr()).repeated.append(product)
        elif (source := self._by_node.get(node._sequence_nr())) is not None:
            source.backward += product.forward
            return
        else:  # a hand-written backward whose forward had no product
            self._pass_of(node._sequence_nr()).products.insert(0, product)
            return
        # Without gradients no node is made, and the number is that of an earlier operator.
        if torch.is_grad_enabled() and product.gradients:
            self._by_node[product.node] = product
        else:
            self._by_node.setdefault(product.node, product)

    def _pass_of(self, node: int) -> _Pass:
        at = bisect_right(self._passes, node, key=lambda each: each.first_node)
        return self._passes[max(at - 1, 0)]

    def restart(self) -> None:
        """As an update begins."""
        self._by_node, self._passes, self._in_update = {}, [_Pass(0)], 0

    def of_step(self) -> Work:
        needed = recomputed = Fraction(0)
        packed = flattened = executed = Fraction(self._in_update)
        texts = []
        for each in self._passes:
            with _disable_current_modes():
                text = None if each.batch is None else _text_of(each.batch, each.targets)
            texts += [text] * (text is not None and each.is_trained)
            head = head_of(each.products, each.vocabulary) if text is not None else []
            needed += _head_needed(head, text.targets) if text is not None else 0
            is_head, is_repeated = set(head).__contains__, set(each.repeated).__contains__
            for product in (*each.products, *each.repeated):
                shares = _shares_of(product, text, is_head(product))
                both, again = product.forward + product.backward, is_repeated(product)
                if not product.is_outer:
                    needed += shares.needed * (product.backward if again else both)
                executed += shares.executed * both
                packed += shares.packed * both
                flattened += shares.flattened * both
                recomputed += shares.executed * product.forward * again
        documents = sorted(each for text in texts if text for each in text.documents)
        return Work(
            needed=round(needed),
            executed=round(executed),
            recomputed=round(recomputed),
            packed=round(packed),
            flattened=round(flattened),
            documents=len(documents),
            tokens=sum(map(len, documents)),
            targets=sum(text.targets for text in texts if text),
            slots=sum(text.rows * text.length for text in texts if text),
            shared_tokens=sum(len(commonprefix(each)) for each in pairwise(documents)),
            uncounted=sorted(self.uncounted),
        )
