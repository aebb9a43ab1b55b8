"""What the taps keep of a sampled pass: a few rows of every module's results, one document's around
the modules that mix tokens, and what the definitions of layers.py expect."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...support import models
from ...support.patching import Guard
from ...trace.measures import Measure
from ..evidence import Use
from ..modules.taps import Call, Keeper, Receiver, Taps, kept, total
from ..nodes import edge_of
from ..options import CannotSample
from ..passes import Pass, through_copies
from . import layers
from .fused_head import FusedHead
from .layers import Expected, Kind, Layer, kind_of
from .selection import select

#: Tokens times modules, for which a document's tensors are kept. Beyond it some are left out.
_MOST_MIXED = 1 << 15
_OF_THE_LOSS = ("out.logits", "out.log_probs", "out.loss", "out.0", "out.1")


@dataclass
class Seen:
    """Of one call."""

    module: torch.nn.Module
    kind: Kind | None
    draws_before: int
    #: It is a part of a mixer's own code, so its tensors may have any shape.
    is_inner: bool = False
    mirror: Call | None = None  # in the document's taps
    layer: Layer | None = None


class SampledKeeper(Keeper):
    def __init__(
        self, current: Pass, mixers: Sequence[torch.nn.Module], number: int, guard: Guard
    ) -> None:
        """`number` counts the passes that were sampled before."""
        self.rows, self.document = select(current.named, number)
        self.taps = Taps(Call(""), self.rows.tokens, cut=self.rows.cut, by_row=True)
        self.mixing = Taps(Call("", judged=False), self.document.tokens)
        self.seen = {self.taps.root: Seen(current.module, None, 0)}
        self.expected: dict[torch.Tensor, list[Expected]] = {}
        self.undefined: set[str] = set()  # parameters that got a gradient from other code
        self.fused: FusedHead | None = None
        self.dropouts = 0  # draws that are explained
        # PEFT's shells hand on the loss, which has no rows.
        whole = models.without_peft(current.module)
        self.untapped = [
            each
            for each in current.module.modules()
            if each is not current.module and (each is whole or whole in each.children())
        ]

        count = min(max(_MOST_MIXED // len(self.document.index), 1), len(mixers))
        self._mixers, self._chosen = set(mixers), set(random.Random(number).sample(mixers, count))
        self._draws, self._guard = current.draws, guard
        self._open = [self.taps.root]
        self._hidden: torch.Tensor | None = None  # from the model's last child
        self._shared: set[tuple[Call, str]] = set()

    def enter(
        self, call: Call, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]
    ) -> None:
        parent = self.seen[self._open[-1]]
        seen = self.seen[call] = Seen(module, kind_of(module), len(self._draws.drawn))
        self._open.append(call)
        seen.is_inner = parent.is_inner or (
            parent.module in self._mixers and not any(map(kind_of, module.modules()))
        )
        call.judged = not (seen.kind or seen.is_inner or module in self._mixers)
        if module in self._chosen:
            seen.mirror = Call(call.path)
            self.mixing.root.children.append(seen.mirror)
        elif parent.module in self._chosen and parent.mirror is not None and not seen.is_inner:
            seen.mirror = Call(call.path, judged=False)
            parent.mirror.children.append(seen.mirror)
        self._keep(call, inputs, list(inputs))

    def leave(
        self,
        call: Call,
        arguments: tuple[tuple[object, ...], dict[str, object]],
        outputs: Mapping[str, torch.Tensor],
    ) -> None:
        seen = self.seen[self._open.pop()]
        if call is self.taps.root:
            return self._leave_model(outputs)
        # Further outputs, such as attention's weights, matter only if they get a gradient.
        self._keep(call, outputs, list(outputs)[:1])
        if self._open == [self.taps.root]:
            self._hidden = next(iter(outputs.values()), None)
        if seen.kind is not None and seen.kind.name == "dropout":
            self.dropouts += len(self._draws.drawn) - seen.draws_before
        seen.layer = self._layer_of(seen, arguments, outputs)
        return None

    def _layer_of(
        self,
        seen: Seen,
        arguments: tuple[tuple[object, ...], dict[str, object]],
        outputs: Mapping[str, torch.Tensor],
    ) -> Layer | None:
        module, name = seen.module, seen.kind and seen.kind.name
        if name is None:
            has_gains = any(each.requires_grad for each in module.parameters(recurse=False))
            fits = has_gains and list(outputs) == ["out"] and not any(module.children())
            return layers.Gains(module, *arguments, outputs["out"]) if fits else None
        given = [each for _, each in models.tensors_in(arguments)]
        if len(given) != 1 or list(outputs) != ["out"]:
            raise CannotSample(f"{type(module).__name__} takes or gives several tensors")
        if name == "embedding":
            return layers.Embedding(module, given[0], self.rows)
        if name == "dropout":
            return layers.Dropout(module)
        return layers.Linear(module, given[0], transposed=name == "transposed")

    def _leave_model(self, outputs: Mapping[str, torch.Tensor]) -> None:
        """The twin is given no labels. So it starts backward from the logits, with the gradient of
        the model's own loss too."""
        by_key = {key.removeprefix("out."): each for key, each in outputs.items()}
        hidden, self._hidden = self._hidden, None
        if (key := models.logits_key(by_key)) is None or "log_probs" in by_key:
            return self._expect_fused_head(hidden)
        if by_key[key].grad_fn is None:
            raise CannotSample("the model's logits get no gradient")
        self._keep(self.taps.root, {"out.logits": by_key[key]}, ["out.logits"])
        node, number = through_copies(edge_of(by_key[key]))
        node.register_prehook(partial(self._guard, self._see_logits_gradient, number))
        return None

    def _expect_fused_head(self, hidden: torch.Tensor | None) -> None:
        root = self.seen[self.taps.root]
        head = root.module.get_output_embeddings()
        fits = kind_of(head) == Kind("linear") and len(self.taps.root.children) == 1
        if hidden is None or not fits or hidden.shape != (*self.rows.batch, head.weight.shape[1]):
            raise CannotSample("the model gives no logits")
        self.fused, root.layer = FusedHead(head, hidden, self.taps.autocast), Layer()

    def _see_logits_gradient(self, number: int, gradients: Sequence[torch.Tensor | None]) -> None:
        if (gradient := gradients[number]) is not None:
            with _disable_current_modes():
                # A head that takes flat rows hands out a view of them.
                rows = self.rows.cut(
                    gradient.unflatten(0, self.rows.batch) if gradient.dim() == 2 else gradient
                )
            assert rows is not None
            self.taps.root.gradients["out.logits"] = [rows.cpu()]

    def _keep(self, call: Call, tensors: Mapping[str, torch.Tensor], needed: list[str]) -> None:
        seen = self.seen[call]
        for key, tensor in tensors.items():
            if (rows := self.rows.cut(tensor)) is None:
                if key in needed and not seen.is_inner:
                    raise CannotSample(
                        f"{call.path or 'the model'} has a tensor that is not by token"
                    )
                continue
            call.values[key] = rows.cpu()
            if self.rows.is_shared(tensor):
                self._shared.add((call, key))
            if seen.mirror is not None:
                seen.mirror.values[key] = kept(self.document.cut(tensor))

    def receive(self, gradient: torch.Tensor, receivers: Sequence[Receiver]) -> None:
        self._guard(self._receive, gradient, receivers)

    def _receive(self, gradient: torch.Tensor, receivers: Sequence[Receiver]) -> None:
        rows = part = None
        for call, key, dtype in receivers:
            seen = self.seen[call]
            if dtype is not None:
                self.undefined |= {key} if seen.layer is None else set()
                continue
            if seen.layer is not None and key == "out":
                for parameter, each in seen.layer.expect(gradient.detach().flatten(0, -2)):
                    self.expected.setdefault(parameter, []).append(each)
            if seen.is_inner or (call is self.taps.root and key in _OF_THE_LOSS):
                continue
            if key not in call.values:
                raise CannotSample(f"the loss reads {key} of {call.path or 'the model'}")
            rows = self.rows.cut(gradient) if rows is None else rows
            assert rows is not None  # as its value was by token
            call.gradients[key].append(rows.cpu())
            if seen.mirror is not None:
                part = kept(self.document.cut(gradient)) if part is None else part
                seen.mirror.gradients.setdefault(key, []).append(part)

    def measure_fused_head(self, use: Use) -> list[Measure]:
        """It also adds the head's call to the taps, so that the twin shows whether the library's
        logits are more than that layer's output."""
        assert self.fused is not None
        known, head, root = use.known, self.fused.head, self.taps.root
        if known is None:
            raise CannotSample("the model gives no logits, and its loss is not known")
        key = next(each for each in root.children[0].values if each.startswith("out"))
        hidden, terms = root.children[0].values[key], root.children[0].gradients.get(key, [])
        by_token = use.head == "log_probs"
        logits, measures = self.fused.on_rows(known, self.rows, total(terms, hidden), by_token)
        if not by_token or any(each.requires_grad for each in head.parameters()):
            value, parts = self.fused.on_all(known)
            measures.append(value)
            for parameter, each in parts:
                self.expected.setdefault(parameter, []).append(each)

        path = next(path for path, each in self.seen[root].module.named_modules() if each is head)
        call = Call(path, values={"in.0": hidden, "out": logits}, gradients={"in.0": terms})
        call.judged, root.values["out.logits"] = False, logits
        root.children.append(call)
        self.seen[call] = Seen(head, Kind("linear"), 0)
        return measures

    def finish(self) -> None:
        """After backward."""
        for call, key in self._shared:  # whose gradient is a sum over the sequences
            call.gradients.pop(key, None)
        self.taps.root.gradients = {"out.logits": self.taps.root.gradients.get("out.logits", [])}
        gauged: set[type] = set()
        for call, seen in self.seen.items():
            if (
                call.blurred
                and call is not self.taps.root
                and (seen.layer or seen.mirror or seen.module in self._mixers)
            ):
                raise CannotSample(f"a gradient goes past the results of {call.path}")
            call.blurred |= seen.is_inner
            if seen.mirror is not None:
                seen.mirror.with_graph = call.with_graph
                seen.mirror.gradients = {key: [] for key in call.gradients} | seen.mirror.gradients
            judged = next((each for each in (call, seen.mirror) if each and each.judged), None)
            spans_layers = len(self._mixers.intersection(seen.module.modules())) > 1
            if judged and not spans_layers and type(seen.module) not in gauged:
                judged.gauged = True
                gauged.add(type(seen.module))
