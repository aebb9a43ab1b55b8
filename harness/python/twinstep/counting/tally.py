"""Lists the products that run, and tells those of attention from the others."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch._ops import OperatorBase
from torch._subclasses import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from .operators import Cost, FusedAttention, attention_of, cost_of, may_hide_products, name_of

#: Whether a query sees a key, as transformers defines a mask: (batch, head, query, key) -> bool.
Rule = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_HIDDEN_BELOW = -5000  # a score; masks add -10,000 or less


@dataclass(frozen=True)
class Attention:
    queries: int
    keys: int
    # From the values, where there are any.
    is_causal: bool = False
    window: int | None = None  # the most keys that a query sees
    rule: Rule | None = None  # of its mask, if that was marked
    chooses_keys: bool = False  # by the top scores of another product
    share_run: float = 1  # of all pairs: a causal kernel leaves out the others

    def pairs_in(self, length: int) -> int:
        """Of a query and a key that it sees, in a document."""
        widest = min(length, self.window or length)
        if not self.is_causal:
            return length * widest
        return widest * (widest + 1) // 2 + (length - widest) * widest


@dataclass(eq=False)
class Product:
    """Multiply-adds, with attention's on all pairs."""

    forward: int
    node: int  # the sequence number of the autograd node that differentiates it
    gradients: int = 0  # operands that need one
    inner: int = 0
    width: int = 0
    right: Hashable = None  # where that factor lies, which in a linear layer is the weight
    backward: int = 0
    attention: Attention | None = None

    @property
    def is_outer(self) -> bool:
        """It adds nothing up, as for rotary angles, and so is element-wise work."""
        return self.inner == 1


@dataclass(frozen=True)
class _Origin:
    """What a tensor was made from, element by element."""

    scores: frozenset[Product] = field(default_factory=frozenset)  # batched products
    rule: Rule | None = None
    weights_of: Attention | None = None  # it has been through that one's softmax


def head_of(products: Sequence[Product], vocabulary: int) -> list[Product]:
    """The last one that is as wide as the vocabulary, with its other chunks and what follows."""
    last = next((each for each in reversed(products) if each.width == vocabulary), None)
    alike = (at for at, each in enumerate(products) if last and each.right == last.right)
    head = list(products[next(alike, len(products)) :])
    return [] if any(each.attention for each in head) else head


def tensors_among(values: object) -> Iterator[torch.Tensor]:
    """An operator's arguments and results are nested at most twice."""
    for value in values if isinstance(values, tuple | list) else (values,):
        for each in value if isinstance(value, tuple | list) else (value,):
            if isinstance(each, torch.Tensor) and each.layout == torch.strided:
                yield each


def _attention_in(scores: torch.Tensor, is_causal: bool = False) -> tuple[bool, int | None]:
    """Whether it is causal, and its window. `scores` [..., queries, keys] may be a mask."""
    if scores.is_meta:
        return is_causal, None
    visible = scores if scores.dtype == torch.bool else scores > _HIDDEN_BELOW
    # A query that is padding may be left to see all keys. One of the rows has none.
    rows = visible.reshape(-1, *visible.shape[-2:])[..., : max(visible.shape[-2], 1)]
    if visible.shape[-2] == 1:  # a mask of the keys alone
        return is_causal, None
    is_causal = is_causal or not bool(rows.triu(1).flatten(1).any(1).all())
    return is_causal, int((rows.tril() if is_causal else rows).sum(-1).max())


class Tally(TorchDispatchMode):  # type: ignore[misc]
    """Plain attention is a batched product whose result goes through a softmax into another."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.uncounted: set[str] = set()
        self._origins: WeakKeyDictionary[torch.UntypedStorage, _Origin] = WeakKeyDictionary()
        self._chose_keys = False

    def on_product(self, product: Product) -> None:
        """It has run. It may yet turn out to be attention's."""
        raise NotImplementedError

    def on_operator(self, operator: OperatorBase, args: Sequence[object], result: object) -> None:
        pass

    def mark_mask(self, mask: torch.Tensor, rule: Rule) -> None:
        self._origins[mask.untyped_storage()] = _Origin(rule=rule)

    def __torch_dispatch__(
        self,
        operator: OperatorBase,
        types: Sequence[type[torch.Tensor]],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if any(map(_dispatches_itself, types)):
            return NotImplemented  # a DTensor or the like comes back as operators on its parts
        result = operator(*args, **kwargs)
        if FakeTensor in types:  # of which only the shapes are worked out
            return result
        self.on_operator(operator, args, result)
        if (cost := cost_of(operator, args, result)) is not None:
            self._add_product(cost, result)
        elif (fused := attention_of(operator, args, kwargs)) is not None:
            self._add_fused(fused)
        elif may_hide_products(operator):
            self.uncounted.add(f"{operator.namespace}::{name_of(operator)}")
        elif self._origins and not operator.is_view:
            self._pass_on(name_of(operator), args, result)
        return result

    def _origin_of(self, tensor: torch.Tensor) -> _Origin | None:
        return self._origins.get(tensor.untyped_storage())

    def _add_product(self, cost: Cost, result: object) -> None:
        gradients = sum(each.requires_grad for each in cost.operands)
        product = Product(cost.multiply_adds, _last_node(), gradients, cost.inner, cost.width)
        for operand in tensors_among(cost.operands):
            product.right = StorageWeakRef(operand.untyped_storage()), operand.storage_offset()
            if (origin := self._origin_of(operand)) and origin.weights_of:
                product.attention = origin.weights_of
        is_batched = cost.inner and isinstance(result, torch.Tensor) and result.dim() == 3
        if is_batched and product.attention is None:
            self._origins[next(tensors_among(result)).untyped_storage()] = _Origin(
                frozenset({product})
            )
        self.on_product(product)

    def _add_fused(self, fused: FusedAttention) -> None:
        is_causal, window = fused.is_causal, None
        if fused.mask is not None:
            is_causal, window = _attention_in(fused.mask, is_causal)
        skips = fused.is_causal and fused.queries == fused.keys
        share_run = (fused.keys + 1) / (2 * fused.keys) if skips else 1
        attention = Attention(fused.queries, fused.keys, is_causal, window, share_run=share_run)
        self.on_product(Product(fused.multiply_adds, _last_node(), 2, attention=attention))

    def _pass_on(self, name: str, args: Sequence[object], result: object) -> None:
        found = [(each, at) for each in tensors_among(args) if (at := self._origin_of(each))]
        if not found:
            return
        scores = frozenset().union(*(origin.scores for _, origin in found))
        rule = next((origin.rule for _, origin in found if origin.rule), None)
        weights_of = next((origin.weights_of for _, origin in found if origin.weights_of), None)
        self._chose_keys |= name == "topk" and bool(scores)
        if name in ("_softmax", "_safe_softmax") and scores and found[0][0].dim() > 2:
            given = found[0][0]
            weights_of = Attention(
                given.shape[-2],
                max(each.width for each in scores),  # without the sinks that are added to them
                *_attention_in(given),
                rule,
                self._chose_keys,
            )
            for each in scores:
                each.attention = weights_of
            scores, rule, self._chose_keys = frozenset(), None, False
        for each in tensors_among(result):
            self._origins[each.untyped_storage()] = _Origin(scores, rule, weights_of)


def _dispatches_itself(kind: type[torch.Tensor]) -> bool:
    return kind is not FakeTensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _last_node() -> int:
    """Autograd makes an operator's node before the operator runs."""
    return int(torch._C._autograd._get_sequence_nr()) - 1
