"""Stands in for base's DDP, whose buckets keep the dtype that they were made in."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from ...capture.copies import Copies
from ...support.patching import wrap


class PlainDdp:
    def __init__(self, hooks: ExitStack, active: Callable[[], bool]) -> None:
        self._active = active
        # the DDP whose gradients the next backward must average
        self._unreduced: torch.nn.parallel.DistributedDataParallel | None = None
        wrap(hooks, torch.nn.parallel.DistributedDataParallel, "forward", self._forward)

    def _forward(
        self,
        original: Callable[..., object],
        ddp: torch.nn.parallel.DistributedDataParallel,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        if not self._active():
            return original(ddp, *args, **kwargs)
        if torch.is_grad_enabled():
            self._unreduced = ddp if ddp.require_backward_grad_sync else None
        if ddp.device_ids:
            device = torch.device(ddp.device_type, ddp.device_ids[0])
            args, kwargs = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda each: each.to(device), (args, kwargs)
            )
        return ddp.module(*args, **kwargs)

    def reduce(self) -> None:
        """After each backward."""
        ddp, self._unreduced = self._unreduced, None
        if ddp is None:
            return
        for each in ddp._module_parameters:
            used = torch.tensor(each.grad is not None, dtype=torch.int64, device=each.device)
            dist.all_reduce(used, group=ddp.process_group)
            if used:
                each.grad = Copies().of_gradient(each) / ddp.process_group.size()
                dist.all_reduce(each.grad, group=ddp.process_group)
