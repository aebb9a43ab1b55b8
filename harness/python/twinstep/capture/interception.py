"""Sees clipping, loss scaling, and what transformers' Trainer logs."""

import importlib
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.utils.clip_grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..support.operators import Mode
from ..support.patching import Guard, wrap
from .layouts.parts import whole

#: Gets the parameters before they are clipped, and returns the clipping's record to fill in.
_Parameters: TypeAlias = torch.Tensor | Iterable[torch.Tensor]
OnClip = Callable[[list[torch.Tensor]], dict[str, Any]]


def watch_clipping(stack: ExitStack, guard: Guard, on_clip: OnClip, changes: Mode) -> None:
    """`changes` follows the script's own operators, and stands aside for these functions'."""

    def begin(parameters: _Parameters) -> tuple[list[torch.Tensor], dict[str, Any]]:
        listed = [parameters] if torch.is_tensor(parameters) else list(parameters)
        return listed, guard(on_clip, listed) or {}

    def with_norm(
        given: bool,
        original: Callable[..., torch.Tensor],
        parameters: _Parameters,
        max_norm: float,
        total_norm: torch.Tensor,
        foreach: bool | None = None,
    ) -> torch.Tensor:
        parameters, record = begin(parameters)
        # The judge can check a norm that was given only if it has every tensor that is clipped.
        complete = len(record.get("parameters", ())) >= sum(
            each.grad is not None for each in parameters
        )
        guard(
            lambda: record.update(
                max_norm=float(max_norm),
                norm=float(whole(total_norm)),
                given_norm=given and complete,
                complete=complete,
            )
        )
        return original(parameters, max_norm, total_norm, foreach)

    def by_norm(
        original: Callable[..., torch.Tensor],
        parameters: _Parameters,
        max_norm: float,
        *rest: Any,
        **keywords: Any,
    ) -> torch.Tensor:
        parameters, record = begin(parameters)
        norm = original(parameters, max_norm, *rest, **keywords)
        guard(lambda: record.update(max_norm=float(max_norm), norm=float(whole(norm))))
        return norm

    def by_value(
        original: Callable[..., None],
        parameters: _Parameters,
        clip_value: float,
        *rest: Any,
        **keywords: Any,
    ) -> None:
        parameters, record = begin(parameters)
        guard(lambda: record.update(max_value=min(float(clip_value), 1e30)))
        return original(parameters, clip_value, *rest, **keywords)

    def unless_compiling(wrapper: Callable[..., object]) -> Callable[..., object]:
        def choose(original: Callable[..., object], *arguments: Any, **keywords: Any) -> object:
            if torch.compiler.is_compiling():
                return original(*arguments, **keywords)
            with changes.standing_aside():
                return wrapper(original, *arguments, **keywords)

        return choose

    wrappers: dict[str, Callable[..., object]] = {
        "clip_grads_with_norm_": partial(with_norm, True),
        "clip_grad_value_": by_value,
    }
    # Since PyTorch 2.6 clip_grad_norm_ calls this, which serves every reference to it.
    if hasattr(torch.nn.utils.clip_grad, "_clip_grads_with_norm_"):
        wrap(
            stack,
            torch.nn.utils.clip_grad,
            "_clip_grads_with_norm_",
            unless_compiling(partial(with_norm, False)),
        )
    else:
        wrappers["clip_grad_norm_"] = by_norm
    for name, wrapper in wrappers.items():
        wrap(stack, torch.nn.utils, name, unless_compiling(wrapper), imported_too=True)


def watch_fsdp1_clipping(
    stack: ExitStack, guard: Guard, on_clip: OnClip, changes: Mode, root: torch.nn.Module
) -> None:
    def clip(
        original: Callable[..., torch.Tensor], max_norm: float, *rest: Any, **keywords: Any
    ) -> torch.Tensor:
        # Where nothing is sharded it calls PyTorch's function, which is watched.
        sharded = any(each.uses_sharded_strategy for each in root._all_handles)
        record = (guard(on_clip, list(root.parameters())) if sharded else None) or {}
        with changes.standing_aside():
            norm = original(max_norm, *rest, **keywords)
        record.update(max_norm=float(max_norm), norm=float(norm), complete=True)
        return norm

    wrap(stack, root, "clip_grad_norm_", clip)


def watch_loss_scaling(
    stack: ExitStack,
    guard: Guard,
    before: Callable[[float], None],
    skipped: Callable[[torch.optim.Optimizer], None],
) -> None:
    """Calls `before(scale)` ahead of a GradScaler's step, and `skipped(optimizer)` if so."""

    def step(
        original: Callable[..., object],
        scaler: torch.amp.GradScaler,
        optimizer: torch.optim.Optimizer,
        *rest: Any,
        **keywords: Any,
    ) -> object:
        if not scaler.is_enabled():
            return original(scaler, optimizer, *rest, **keywords)
        guard(before, scaler.get_scale())
        steps: list[object] = []
        with register_optimizer_step_pre_hook(lambda *given: steps.append(given)):
            result = original(scaler, optimizer, *rest, **keywords)
        if not steps:
            guard(skipped, optimizer)
        return result

    wrap(stack, torch.amp.GradScaler, "step", step)


def make_draws_visible(stack: ExitStack) -> None:
    """Inductor and a GPU's attention draw inside their kernels, where no replay can follow.
    This has them call PyTorch's operators, which draw from the same distributions."""

    def attend(
        original: Callable[..., object], query: torch.Tensor, *args: Any, **kwargs: Any
    ) -> object:
        rate = args[3] if len(args) > 3 else kwargs.get("dropout_p", 0)
        if not (rate and query.is_cuda):
            return original(query, *args, **kwargs)
        with sdpa_kernel(SDPBackend.MATH):
            return original(query, *args, **kwargs)

    def compile_with_fallback(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        importlib.import_module("torch._inductor.config").fallback_random = True  # type: ignore[attr-defined]
        return original(*args, **kwargs)

    wrap(stack, torch, "compile", compile_with_fallback)
    if torch.version.cuda:
        wrap(stack, torch.nn.functional, "scaled_dot_product_attention", attend)


class PipelineWatch:
    """Calls `on_reduced()` when a stage has its whole gradient, and has yet to divide it."""

    def __init__(self, stack: ExitStack, guard: Guard, on_reduced: Callable[[], None]) -> None:
        self._stack, self._guard, self._on_reduced = stack, guard, on_reduced
        self._attached = False

    def attach(self) -> None:
        """Does nothing until the library has been imported."""
        module = sys.modules.get("torch.distributed.pipelining.stage")
        if module is not None and not self._attached:
            self._attached = True
            wrap(self._stack, module._PipelineStageBase, "scale_grads", self._scale)

    def _scale(self, original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        self._guard(self._on_reduced)
        original(*arguments, **keywords)


class TrainerWatch:
    """Calls `on_log(logs)` when a Trainer has logged one step. `insist` has it log every step."""

    def __init__(
        self,
        stack: ExitStack,
        guard: Guard,
        on_log: Callable[[Mapping[str, Any]], None],
        insist: bool,
    ) -> None:
        self.may_log = False  # the step under way is a Trainer's
        self._stack, self._guard, self._on_log, self._insist = stack, guard, on_log, insist
        self._attached = False

    def attach(self) -> None:
        """Does nothing until transformers' Trainer has been imported."""
        module = sys.modules.get("transformers.trainer_callback")
        if module is not None and not self._attached:
            self._attached = True
            wrap(self._stack, module.CallbackHandler, "call_event", self._call_event)

    def _call_event(
        self,
        original: Callable[..., Any],
        handler: Any,
        event: str,
        args: Any,
        state: Any,
        control: Any,
        **more: Any,
    ) -> Any:
        logs = dict(more.get("logs") or {})  # before a callback rounds them for display
        control = original(handler, event, args, state, control, **more)
        if event in ("on_step_begin", "on_substep_end", "on_pre_optimizer_step"):
            self.may_log = True
        elif event == "on_step_end" and self._insist:
            control.should_log = True
        elif event == "on_log" and "loss" in logs:
            self.may_log = False
            steps = [each["step"] for each in state.log_history[:-1] if "loss" in each]
            if state.global_step - max(steps, default=0) != 1:
                del logs["loss"]  # a mean over several steps
            self._guard(self._on_log, logs)
        return control
