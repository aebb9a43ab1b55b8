"""Follows DeepSpeed's ZeRO, whose optimizer steps flat master weights, one buffer at a time."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ...support.patching import Guard, wrap
from ..options import CannotRecord
from ..step import Step
from .layout import Layout
from .parts import FlatPart, Part

# Each kind of optimizer, with its name for the master weights.
_MASTERS = {
    "DeepSpeedZeroOptimizer": "single_partition_of_fp32_groups",
    "DeepSpeedZeroOptimizer_Stage3": "fp32_partitioned_groups_flat",
    "BF16_Optimizer": "fp32_groups_flat_partition",
}


def has_master_weights(engine: Any) -> bool:
    return type(engine.optimizer).__name__ in _MASTERS


def _refuse_what_cannot_be_followed(engine: Any) -> None:
    zero = engine.optimizer
    for used, what in (
        (engine.mpu is not None or engine.pipeline_parallelism, "model parallelism"),
        (engine.has_moe_layers, "expert parallelism"),
        (getattr(zero, "swap_optimizer", False), "optimizer on NVMe"),
        (hasattr(zero, "backup_optimizer") and zero.partial_offload < 1, "partial offload"),
        (getattr(zero, "zenflow", False), "ZenFlow"),
        ("muon" in type(zero.optimizer).__name__.lower(), "Muon"),
    ):
        if used:
            raise CannotRecord(f"DeepSpeed's {what} cannot be followed; turn it off for the check")


class ZeroWatch:
    def __init__(
        self,
        stack: ExitStack,
        guard: Guard,
        engine: Any,
        recorded_step: Callable[[], Step | None],
        on_end: Callable[[torch.optim.Optimizer, bool], None],
    ) -> None:
        """`on_end(optimizer, skipped)` follows each step, of all buffers together."""
        _refuse_what_cannot_be_followed(engine)
        self.stepping = False
        self.model, self._zero = engine.module, engine.optimizer
        self.masters = list(getattr(self._zero, _MASTERS[type(self._zero).__name__]))
        self._stage = engine.zero_optimization_stage()
        self._guard, self._recorded_step, self._on_end = guard, recorded_step, on_end
        wrap(stack, self._zero, "step", self._step)
        wrap(stack, self._zero, "unscale_and_clip_grads", self._unscale_and_clip)
        # Its CPU Adam would scale the gradient itself, and so hide the one that it steps with.
        wrap(stack, self._zero, "_grad_scale_for_cpu_adam", lambda *_: None)

    def _step(self, original: Callable[..., object], *arguments: Any, **keywords: Any) -> object:
        self._guard(self._begin)
        self.stepping = True
        try:
            result = original(*arguments, **keywords)
        finally:
            self.stepping = False
        self._guard(self._end)
        return result

    def _begin(self) -> None:
        if (step := self._recorded_step()) is not None:
            step.raw, step.loss_scale = {}, float(getattr(self._zero, "loss_scale", 1))
            gradients = getattr(self._zero, "fp32_groups_gradient_flat_partition", ())
            for master, gradient in zip(self.masters, gradients, strict=False):
                step.gradient[master] = gradient.detach().clone()

    def _unscale_and_clip(
        self,
        original: Callable[..., object],
        which: int | Sequence[torch.Tensor],
        *rest: Any,
        **keywords: Any,
    ) -> object:
        self._guard(self._keep_gradient, which)
        return original(which, *rest, **keywords)

    def _keep_gradient(self, which: int | Sequence[torch.Tensor]) -> None:
        """`which` is a buffer's number, or its gradient in a list."""
        if (step := self._recorded_step()) is not None:
            for number, master in enumerate(self.masters):
                if which == number if isinstance(which, int) else master.grad is which[0]:
                    step.gradient[master] = master.grad.detach() / step.loss_scale

    def _end(self) -> None:
        zero, skipped = self._zero, bool(getattr(self._zero, "overflow", False))
        if (step := self._recorded_step()) is not None:
            if skipped:
                for number, master in enumerate(self.masters):
                    group = zero.sub_group_to_group_id[number] if self._stage == 3 else number
                    settings = zero.optimizer.param_groups[group]
                    step.before_update(zero.optimizer, [settings | {"params": [master]}])
            elif zero.clip_grad > 0:
                clipping = {"max_norm": zero.clip_grad, "norm": float(zero._global_grad_norm)}
                step.clippings.append(clipping | {"parameters": self.masters, "complete": True})
        self._on_end(zero.optimizer, skipped)

    def layout(self) -> Layout:
        layout = Layout(self.model, averages=True)
        parts: dict[torch.Tensor, FlatPart | None] = {}
        for module in self.model.modules():
            for key, tensor in dict.items(module._parameters):  # ZeRO's own look-up may gather
                if tensor is not None and tensor not in parts:
                    parts[tensor] = self._part_of(tensor)
                if (part := parts.get(tensor)) is not None:
                    layout.add(part, [(module, key)])
                    layout.note_formats(
                        tensor.dtype, getattr(self._zero, "communication_data_type", None)
                    )
                    layout.ways[f"ZeRO-{self._stage}"] = part.shards
        return layout

    def _part_of(self, tensor: torch.Tensor) -> FlatPart | None:
        """Nothing for a frozen tensor that every rank has whole."""
        if self._stage == 3:
            group, size = tensor.ds_process_group, tensor.ds_tensor.ds_numel
            place = self._zero.grad_position.get(self._zero.get_param_id(tensor))
            part = _flat(self.masters[place[0]] if place else tensor.ds_tensor, tensor, group)
            part.begin_in_held = place[1] if place else 0
            part.begin_in_whole = size * dist.get_rank(group)
            part.count = max(min(size, tensor.ds_numel - part.begin_in_whole), 0)
            part.working = replace(part, held=tensor.ds_tensor, begin_in_held=0)
            return part
        if not hasattr(tensor, "_hp_mapping"):
            return None
        groups = getattr(self._zero, "bit16_groups", None) or self._zero.bf16_groups
        number = next(i for i, each in enumerate(groups) if any(one is tensor for one in each))
        part = _flat(self.masters[number], tensor, tensor._dp_group)
        part.working = Part(tensor, part.shape)
        if (mapping := tensor._hp_mapping) is not None:
            part.begin_in_held = mapping.hp_fragment_address.start
            part.begin_in_whole = mapping.lp_fragment_address.start
            part.count = mapping.lp_fragment_address.numel
        return part


def _flat(held: torch.Tensor, tensor: torch.Tensor, group: dist.ProcessGroup) -> FlatPart:
    shape = tuple(getattr(tensor, "ds_shape", tensor.shape))
    return FlatPart(held, shape, shards=dist.get_world_size(group), managed=True, group=group)
