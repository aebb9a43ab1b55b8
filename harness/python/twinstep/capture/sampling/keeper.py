"""What the taps keep of a sampled pass: a few rows of every module's results, its mirrors, and what
the definitions of layers expect."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...support import models, quantized
from ...support.patching import Guard
from ..modules.taps import Arguments, Call, Keeper, Receiver, Taps, boundary
from ..nodes import edge_of
from ..options import CannotSample, NotByToken
from ..passes import Pass, through_copies
from . import layers, plans
from .experts import Experts
from .fused_head import FusedHead
from .kinds import Kind
from .layers import Expected, Layer
from .mirrors import outline_of
from .selection import any_rows, is_plain_text, select
from .structure import Structure

_OF_THE_LOSS = ("out.logits", "out.log_probs", "out.loss", "out.aux_loss", "out.0", "out.1")
_ROUTERS = "out.router_logits"


@dataclass
class Seen:
    """Of one call."""

    module: torch.nn.Module
    kind: Kind | None
    draws_before: int = 0
    by_token: bool = True  # its rows are those of the selection
    layer: Layer | None = None


class SampledKeeper(Keeper):
    def __init__(self, current: Pass, structure: Structure, number: int, guard: Guard) -> None:
        """`number` counts the passes that were sampled before."""
        named, self._structure = current.named, structure
        self._draws, self._guard = current.draws, guard
        #: The twin judges rows of every module. Or else it judges some blocks on all tokens.
        self._by_token = is_plain_text(named) and not structure.by_blocks
        self.rows, document = select(named, number, self._by_token)
        self.taps = Taps(Call(""), self.rows.tokens, cut=self._cut, by_row=True)
        self.seen = {self.taps.root: Seen(current.module, None)}
        self.untapped = structure.untapped
        #: The parameters that the twin gets, as the pass reads them.
        self.given = {each: structure.weights.read(each).clone() for each in structure.given}
        self.expected: dict[torch.Tensor, list[Expected]] = {}
        self.undefined: set[str] = set()  # parameters that got a gradient from other code
        self.fused: FusedHead | None = None
        self.dropouts = 0  # draws that are explained

        self._has_balancing = plans.has_balancing(current.module, named)
        if self._by_token:
            mirrors = [plans.of_mixers(structure, document, number)]
            mirrors += filter(None, [plans.of_hosts(structure, named, number)])
        else:
            mirrors = [plans.of_blocks(structure, named, number)]
        self.mixed_tokens = mirrors[0].taps.tokens.places.shape[1]  # type: ignore[union-attr]
        self.mirrors = mirrors + [plans.of_balancing(structure, named)] * self._has_balancing
        for each in self.mirrors:
            each.begin(self.taps.root)
        self._open = [self.taps.root]
        self._hidden: torch.Tensor | None = None  # from the model's last child
        self._shared: set[tuple[Call, str]] = set()

    def _cut(self, tensor: torch.Tensor) -> torch.Tensor | None:
        rows = self.rows.cut(tensor)
        return rows if rows is not None or self._by_token else any_rows(tensor)

    def enter(
        self, call: Call, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]
    ) -> None:
        structure = self._structure
        seen = self.seen[call] = Seen(module, structure.kind(module), len(self._draws.drawn))
        call.judged = not (seen.kind or module in structure.inner or module in structure.mixers)
        for each in self.mirrors:
            each.enter(call, self._open[-1], module, inputs)
        self._keep(call, inputs, list(inputs) if self._by_token or seen.kind else [])
        self._open.append(call)

    def leave(self, call: Call, arguments: Arguments, output: object) -> None:
        seen, outputs = self.seen[self._open.pop()], boundary(output, "out")
        for each in self.mirrors:
            each.keep(call, outputs)
            each.skip(call, seen.module, output)
        if call is self.taps.root:
            return self._leave_model(outputs)
        # Further outputs, such as attention's weights, matter only if they get a gradient.
        self._keep(call, outputs, list(outputs)[:1])
        if self._open == [self.taps.root]:
            self._hidden = next(iter(outputs.values()), None)
            if not self._by_token and seen.kind is None:  # a mirror has what lies within
                self.taps.skipped[call.path] = outline_of(output, self.rows.cut)
        if seen.kind is not None and seen.kind.name == "dropout":
            self.dropouts += len(self._draws.drawn) - seen.draws_before
        seen.layer = self._layer_of(call, arguments, outputs)
        return None

    def choose(self, call: Call, indices: torch.Tensor) -> None:
        if (rows := self.rows.cut(indices)) is not None:
            call.choices.append(rows.cpu())
        for each in self.mirrors:
            each.choose(call, indices)

    def _layer_of(
        self, call: Call, arguments: Arguments, outputs: Mapping[str, torch.Tensor]
    ) -> Layer | None:
        module, kind = self.seen[call].module, self.seen[call].kind
        held = self._structure.weights.of(module)
        if kind is None:
            trained = [key for key, each in held.items() if each.requires_grad]
            if not (trained and module in self._structure.gains and list(outputs) == ["out"]):
                return None
            own = {key: self.given[each] for key, each in held.items()}
            return layers.Gains(module, own, trained, arguments, outputs["out"])
        given = [each for _, each in models.tensors_in(arguments)]
        floats = [True, False, True] if kind.name == "experts" else [kind.name != "embedding"]
        if [each.is_floating_point() for each in given] != floats or list(outputs) != ["out"]:
            raise CannotSample(f"{type(module).__name__} takes or gives other tensors than usual")
        if kind.name == "experts":
            experts = Experts(module, held, given, self.rows.cut, self.taps.autocast)
            call.indices = None if experts.indices is None else experts.indices.cpu()
            return experts
        if kind.name == "embedding":
            return layers.Embedding(module, held, given[0], self.rows)
        if kind.name == "dropout":
            return layers.Dropout(module)
        operands = quantized.operands_of(module)
        return layers.Linear(
            held, given[0], kind.name == "transposed", operands, self.taps.autocast
        )

    def _leave_model(self, outputs: Mapping[str, torch.Tensor]) -> None:
        """The twin is given no labels. So it starts backward from the logits, with the gradient of
        the model's own loss too."""
        if self._has_balancing and "out.aux_loss" in outputs:
            self._watch_total(outputs["out.aux_loss"], self._see_balancing_gradient)
        by_key = {key.removeprefix("out."): each for key, each in outputs.items()}
        hidden, self._hidden = self._hidden, None
        if (key := models.logits_key(by_key)) is None or "log_probs" in by_key:
            return self._expect_fused_head(hidden)
        if by_key[key].grad_fn is None:
            raise CannotSample("the model's logits get no gradient")
        self._keep(self.taps.root, {"out.logits": by_key[key]}, ["out.logits"])
        return self._watch_total(by_key[key], self._see_logits_gradient)

    def _watch_total(self, output: torch.Tensor, see: Callable[[torch.Tensor], None]) -> None:
        def hook(number: int, gradients: Sequence[torch.Tensor | None]) -> None:
            if (gradient := gradients[number]) is not None:
                with _disable_current_modes():
                    see(gradient)

        if output.grad_fn is not None:
            node, number = through_copies(edge_of(output))
            node.register_prehook(partial(self._guard, hook, number))

    def _expect_fused_head(self, hidden: torch.Tensor | None) -> None:
        root = self.seen[self.taps.root]
        head = root.module.get_output_embeddings()
        fits = self._structure.kind(head) == Kind("linear") and len(self.taps.root.children) == 1
        if hidden is None or not fits or hidden.shape != (*self.rows.batch, head.in_features):
            raise CannotSample("the model gives no logits")
        self.fused, root.layer = FusedHead(head, hidden, self.taps.autocast), Layer()

    def _see_logits_gradient(self, gradient: torch.Tensor) -> None:
        # A head that takes flat rows hands out a view of them.
        rows = self.rows.cut(
            gradient.unflatten(0, self.rows.batch) if gradient.dim() == 2 else gradient
        )
        assert rows is not None
        self.taps.root.gradients["out.logits"] = [rows.cpu()]

    def _see_balancing_gradient(self, gradient: torch.Tensor) -> None:
        self.mirrors[-1].taps.root.gradients["out.aux_loss"] = [gradient.to("cpu", copy=True)]

    def _keep(self, call: Call, tensors: Mapping[str, torch.Tensor], needed: list[str]) -> None:
        seen = self.seen[call]
        # The twin takes rows for tokens, except where a mirror stands for them.
        is_free = seen.module in self._structure.inner if self._by_token else len(self._open) > 1
        for key, tensor in tensors.items():
            if (rows := self.rows.cut(tensor)) is None:
                if key in needed and not is_free:
                    name = call.path or "the model"
                    raise NotByToken(f"{name} has a tensor that is not by token")
                seen.by_token, rows = False, self._cut(tensor)
            if rows is not None:
                call.values[key] = rows.cpu()
            if self.rows.is_shared(tensor):
                self._shared.add((call, key))

    def receive(self, gradient: torch.Tensor, receivers: Sequence[Receiver]) -> None:
        self._guard(self._receive, gradient, receivers)

    def _receive(self, gradient: torch.Tensor, receivers: Sequence[Receiver]) -> None:
        for mirror in self.mirrors:
            mirror.receive(gradient, receivers)
        rows = None
        for call, key, dtype in receivers:
            seen = self.seen[call]
            if dtype is not None:
                self.undefined |= set() if seen.layer or self._is_hosted(seen, key) else {key}
                continue
            if seen.layer is not None and key == "out":
                self.expect(seen.module, seen.layer.expect(gradient.detach().flatten(0, -2)))
            if self._by_token and seen.module in self._structure.inner:
                continue
            if call is self.taps.root and key.startswith((*_OF_THE_LOSS, _ROUTERS)):
                continue
            if key not in call.values:
                raise NotByToken(f"the loss reads {key} of {call.path or 'the model'}")
            rows = self._cut(gradient) if rows is None else rows
            assert rows is not None  # as its value had some
            call.gradients[key].append(rows.cpu())

    def _is_hosted(self, seen: Seen, name: str) -> bool:
        """Whether a mirror would have that term of that parameter's gradient."""
        hosts, module = self._structure.hosts, seen.module
        owners = [self._structure.inner.get(module, module)] if self._by_token else hosts
        parameter = self._structure.weights.named[name]
        return any(each is parameter for owner in owners for each in hosts.get(owner, ()))

    def expect(self, module: torch.nn.Module, parts: Iterator[tuple[str, Expected]]) -> None:
        for key, each in parts:
            self.expected.setdefault(self._structure.weights.of(module)[key], []).append(each)

    def finish(self) -> None:
        """After backward."""
        for call, key in self._shared:  # whose gradient is a sum over the sequences
            call.gradients.pop(key, None)
        root, structure = self.taps.root, self._structure
        root.gradients = {"out.logits": root.gradients.get("out.logits", [])}
        # A mirror judges the balancing loss, so here its gradient only passes through.
        for key in (one for one in root.children[0].values if one.startswith(_ROUTERS)):
            root.values[key] = root.children[0].values[key]
            root.gradients[key] = root.children[0].gradients.get(key, [])
        for call, seen in self.seen.items():
            is_needed = (
                seen.layer or seen.module in structure.mixers or seen.module in structure.hosts
            )
            if call.blurred and call is not root and is_needed:
                raise CannotSample(f"a gradient goes past the results of {call.path}")
        for mirror in self.mirrors:
            mirror.finish()
            if unseen := mirror.taps.parameters - self.taps.parameters:
                self.undefined |= unseen if self._by_token else set()
                mirror.taps.parameters -= unseen
        for call, seen in self.seen.items():
            call.blurred |= self._by_token and seen.module in structure.inner
        self._gauge()

    def _gauge(self) -> None:
        """One call of each class, and the smallest mirror of it."""
        gauged: set[type] = set()
        for call, seen in self.seen.items():
            own = [call] * (self._by_token or call is self.taps.root)
            own += [each.calls[call] for each in self.mirrors if call in each.calls]
            judged = next((each for each in own if each.judged), None)
            if judged is None or type(seen.module) in gauged:
                continue
            if sum(each in self._structure.blocks for each in seen.module.modules()) <= 1:
                judged.gauged = True
                gauged.add(type(seen.module))

    def twin_runs(self) -> Iterator[tuple[dict[str, object], Taps]]:
        """The arguments of each, and what it is to be held against."""
        taps = replace(self.taps, cut=None, parameters=set())
        if not self._by_token:
            taps.root = replace(taps.root, children=list(map(self._ends_of, taps.root.children)))
        model = self._structure.model
        yield plans.call_on(model, self.rows, self._has_balancing, logits=True), taps
        yield from ((each.kwargs, each.taps) for each in self.mirrors)

    def _ends_of(self, call: Call) -> Call:
        """The twin's rows are of text, so a child of the model gets no images there."""
        is_skipped = call.path in self.taps.skipped
        values = {key: one for key, one in call.values.items() if key[:2] != "in" or not is_skipped}
        return replace(call, children=[], values=values, judged=False)
