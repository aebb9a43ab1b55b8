"""Which tensors a loop trains, by which optimizers, and inside which wrappers."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..support import models
from ..support.operators import Mode
from ..support.patching import Guard
from . import interception
from .layouts.parts import is_flat, is_on_mesh
from .layouts.zero import ZeroWatch, has_master_weights
from .optimizer_copies import parameters_of, snapshot_of
from .optimizers import is_trained, updates_of
from .step import Step


class Trained:
    def __init__(
        self,
        stack: ExitStack,
        guard: Guard,
        optimizers: Callable[[], Sequence[Optimizer]],
        open_step: Callable[[], Step | None],
        after_zero: Callable[[Optimizer, bool], None],
    ) -> None:
        self.called: WeakKeyDictionary[torch.nn.Module, None] = WeakKeyDictionary()  # in order
        self._leaves = WeakIdKeyDictionary()  # of the graphs so far
        self.by_hand: list[torch.Tensor] = []  # that a loop without an optimizer has updated
        self.shells: list[torch.nn.Module] = []  # the wrappers of DDP, FSDP1 and DeepSpeed
        self.zero: ZeroWatch | None = None
        self._stack, self._guard, self._optimizers = stack, guard, optimizers
        self._open_step, self._after_zero = open_step, after_zero
        self._counts: WeakKeyDictionary[Optimizer, dict[torch.Tensor, int]] = WeakKeyDictionary()

    @property
    def leaves(self) -> list[torch.Tensor]:
        return list(self._leaves)

    def see_leaves(
        self, leaves: Iterable[torch.Tensor], modules: Iterable[torch.nn.Module]
    ) -> None:
        """A graph lacks the modules' parameters that a checkpoint hides, or a pass has skipped."""
        inside = (each for module in modules for each in module.parameters() if each.requires_grad)
        self._leaves.update(dict.fromkeys([*inside, *leaves]))

    def parameters(self, optimizers: Sequence[Optimizer] | None = None) -> list[torch.Tensor]:
        """Models that take turns may be frozen while it is the other's."""
        if self.zero is not None:
            return self.zero.masters
        if not self._optimizers():
            # Of models that take turns, the later ones are in no graph yet.
            inside = (each for module in self.called for each in module.parameters())
            waiting = (each for each in inside if each.requires_grad)
            return self.by_hand or list(dict.fromkeys([*self.leaves, *waiting]))
        every = map(parameters_of, self._optimizers() if optimizers is None else optimizers)
        chosen = (list(filter(is_trained, own)) or own for own in every)
        return list(dict.fromkeys(each for own in chosen for each in own))

    def visible_groups(self) -> list[list[torch.Tensor]]:
        """Each optimizer's tensors, unless a library keeps their gradients."""
        if self.zero is not None:
            return [[]]
        return [self.parameters([each]) for each in self._optimizers()] or [self.parameters()]

    def steps_some_of(self, module: torch.nn.Module) -> bool:
        return not set(self.parameters()).isdisjoint(module.parameters())

    def meet_shell(
        self, shell: torch.nn.Module, on_clip: interception.OnClip, changes: Mode
    ) -> None:
        if shell in self.shells:
            return
        if models.is_deepspeed_engine(shell) and has_master_weights(shell):
            self.zero = ZeroWatch(
                self._stack, self._guard, shell, self._open_step, self._after_zero
            )
        elif hasattr(shell, "_fsdp_wrapped_module"):
            interception.watch_fsdp1_clipping(self._stack, self._guard, on_clip, changes, shell)
        elif not models.is_ddp(shell):
            return
        self.shells.append(shell)

    def begin_update(self, step: Step, optimizer: Optimizer, replayed: bool) -> None:
        step.before_update(optimizer)
        own = {each: one for each, one in step.updates.items() if one.optimizer is optimizer}
        for tensor, update in own.items():
            if update.settings.get("guessed"):  # it may keep its count anywhere, and from any start
                counts = self._counts.get(optimizer, {})
                update.updates_before = counts.get(tensor, update.updates_before)
        settings = (each.settings for each in own.values())
        if replayed and any(each["name"] == "other" or each.get("guessed") for each in settings):
            step.snapshots[optimizer] = snapshot_of(optimizer)

    def count_update(self, optimizer: Optimizer) -> None:
        counts = self._counts.setdefault(optimizer, {})
        for group in optimizer.param_groups:
            for each in (one for one in group["params"] if one.grad is not None):
                counts[each] = counts.get(each, updates_of(optimizer, group, each)) + 1

    def is_complete(self, step: Step) -> bool:
        """Whether no other optimizer is waiting, and no master has yet to be copied back."""
        done = set(self.parameters(step.finished))
        # All ranks must agree, and FSDP1 gives an empty shard no gradient.
        others = (each for each in self.parameters() if each not in done)
        if any(each.grad is not None or is_flat(each) for each in others):
            return False
        plain = [each for each in done if not (is_flat(each) or is_on_mesh(each))]
        in_modules = {each for module in self.called for each in module.parameters()}
        copies = (each for each in plain if each not in in_modules and each not in self._leaves)
        return not any(each.grad is not None for each in copies) or set(self.leaves) <= done
