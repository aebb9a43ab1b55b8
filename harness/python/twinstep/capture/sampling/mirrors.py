"""A few rows cannot show code that mixes tokens, nor a parameter's gradient. So some calls of a
sampled pass are kept again with more tokens, for another run of the twin."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...support import models
from ..modules.taps import Call, Taps, kept

Cut = Callable[[torch.Tensor], torch.Tensor | None]


def outline_of(output: object, cut: Cut) -> object:
    """A module's result, with tensors on the meta device and without its cache."""
    tensors = [each.detach() for _, each in models.tensors_in(output)]
    parts = (each if (part := cut(each)) is None else part for each in tensors)
    identities = (id(each) for _, each in models.tensors_in(output))
    outlines = {key: each.to("meta") for key, each in zip(identities, parts, strict=True)}
    outline = models.replaced(output, outlines)
    if not isinstance(outline, Mapping):
        return outline
    return type(outline)(**{key: one for key, one in outline.items() if [*models.tensors_in(one)]})


@dataclass(eq=False)
class Mirror:
    """It has the calls of the modules that are `judged`, and the results of their children."""

    taps: Taps
    kwargs: dict[str, object]  # of the twin's call
    judged: Collection[torch.nn.Module]
    #: Children that count as their parent's own code.
    inner: Collection[torch.nn.Module]
    #: Modules that the twin need not run.
    skipped: Collection[torch.nn.Module]
    cut: Cut = lambda tensor: tensor
    keeps: Callable[[str], bool] = lambda key: True
    #: By the subject's call: its own here, and the innermost one here that it lies in.
    calls: dict[Call, Call] = field(default_factory=dict)
    _within: dict[Call, Call] = field(default_factory=dict)
    _copies: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def begin(self, root: Call) -> None:
        self._within[root] = self.taps.root
        if self.taps.root.judged:
            self.calls[root] = self.taps.root

    def enter(
        self,
        call: Call,
        parent: Call,
        module: torch.nn.Module,
        inputs: Mapping[str, torch.Tensor],
    ) -> None:
        outer = self._within[call] = self._within[parent]
        is_child = parent in self.calls and outer.judged and module not in self.inner
        if module in self.judged or is_child:
            own = Call(call.path, call.words, judged=module in self.judged)
            self.calls[call] = self._within[call] = own
            outer.children.append(own)
            self.keep(call, inputs)

    def keep(self, call: Call, tensors: Mapping[str, torch.Tensor]) -> None:
        for key, tensor in tensors.items() if call in self.calls else ():
            if self.keeps(key) and (copy := self._copy_of(tensor)) is not None:
                self.calls[call].values[key] = copy

    def _copy_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        version, copy = self._copies.get(tensor, (None, None))
        if version != tensor._version:
            copy = None if (part := self.cut(tensor)) is None else kept(part)
            self._copies[tensor] = tensor._version, copy
        return copy

    def skip(self, call: Call, module: torch.nn.Module, output: object) -> None:
        if module in self.skipped:
            self.taps.skipped[call.path] = outline_of(output, self.cut)

    def choose(self, call: Call, indices: torch.Tensor) -> None:
        if (own := self._within[call]).judged and (part := self.cut(indices)) is not None:
            own.choices.append(kept(part))

    def receive(
        self, gradient: torch.Tensor, receivers: Collection[tuple[Call, str, torch.dtype | None]]
    ) -> None:
        part = None
        for call, key, dtype in receivers:
            own = self._within[call]
            if dtype is not None and key in self.taps.parameters and own.judged:
                own.parameter_gradients.setdefault(key, []).append(kept(gradient.to(dtype)))
            elif dtype is None and call in self.calls and key in own.values:
                part = kept(self.cut(gradient)) if part is None else part
                own.gradients.setdefault(key, []).append(part)

    def finish(self) -> None:
        """After backward."""
        for call, own in self.calls.items():
            own.with_graph = call.with_graph
            own.blurred = call.blurred and own is not self.taps.root
            own.gradients = {key: [] for key in call.gradients if key in own.values} | own.gradients
        self._copies = WeakIdKeyDictionary()
