"""Times a script's steps for `gate --judge`, and holds it between its turns."""

import json
import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..capture.passes import PassObserver, PassWatch
from ..replay.base.examples import examples_in
from ..support import models
from ..support.patching import wrap
from ..support.ranks import own_rank, side_group
from .script_session import Report


class Pacer(PassObserver):
    """A step lasts from one update's beginning to the next one's, and so has all of the loop in it.

    Rank 0 reads the number of steps of a turn from the pipe `turns`, and writes a line of JSON for
    each step to the pipe `steps`.
    """

    def __init__(self, scratch: Path, data_ranks: Sequence[int] | None, report: Report) -> None:
        """The tokens of `data_ranks` are counted; by default, those of all."""
        self._scratch, self._data_ranks, self._report = scratch, data_ranks, report
        self._first: torch.optim.Optimizer | None = None  # the optimizer that marks a step
        self._saw_backward = self._uses_backward = self._ignored = False
        self._inputs: list[tuple[torch.nn.Module, tuple[object, ...], dict[str, object]]] = []
        self._began = 0.0
        self._left = 0  # steps of this turn
        self._group: dist.ProcessGroup | None = None
        self._hooked: set[torch.nn.Module] = set()
        # Only the first step, which is not timed, is searched for the model.
        self._search = ExitStack()
        PassWatch(self._search, lambda call, *rest: call(*rest), self)
        wrap(ExitStack(), torch.autograd, "backward", self._backward)
        register_optimizer_step_pre_hook(self._before_update)

    def wants(self, module: torch.nn.Module) -> bool:
        trains = any(each.requires_grad for each in module.parameters())
        return trains and models.shell_content(module) is None

    def on_pass(self, module: torch.nn.Module) -> bool:
        if module not in self._hooked:
            self._hooked.add(module)
            module.register_forward_pre_hook(self._keep_inputs, with_kwargs=True)
        return False

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _keep_inputs(
        self, module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        self._report("alive", "")
        if torch.is_grad_enabled() and module.training:
            self._inputs.append((module, args, kwargs))

    def _backward(
        self, original: Callable[..., object], *arguments: Any, **keywords: Any
    ) -> object:
        if not torch.compiler.is_compiling():
            self._saw_backward = self._uses_backward = True
        return original(*arguments, **keywords)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._first is None:
            self._begin(optimizer)
        elif optimizer is self._first and (self._saw_backward or not self._uses_backward):
            self._end_step()
        else:
            return
        if not self._ignored and self._left == 0:
            self._wait_for_turn()
        self._saw_backward, self._inputs = False, []
        self._meet()
        self._began = time.perf_counter()

    def _begin(self, optimizer: torch.optim.Optimizer) -> None:
        self._first = optimizer
        self._search.close()
        if dist.is_initialized() and dist.get_world_size() > 1:
            self._group = side_group()
        elif own_rank() == 0:
            try:  # Of processes that train independently, the first to take a step is timed.
                (self._scratch / "claim").touch(exist_ok=False)
            except FileExistsError:
                self._ignored = True
        if own_rank() == 0 and not self._ignored:
            self._turns = (self._scratch / "turns").open()
            self._steps = (self._scratch / "steps").open("w", buffering=1)

    def _meet(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if self._group is not None:
            dist.barrier(self._group)

    def _end_step(self) -> None:
        self._meet()
        seconds = time.perf_counter() - self._began
        if self._ignored:
            return
        self._left -= 1
        shares = [self._account()]
        if self._group is not None:
            shares *= self._group.size()
            dist.all_gather_object(shares, shares[0], self._group)
        if own_rank() == 0:
            counted = [shares[rank] for rank in self._data_ranks or range(len(shares))]
            line = {
                "seconds": seconds,
                "documents": [each for share in counted for each in share["documents"]],
                "resident_bytes": max(each["resident_bytes"] for each in shares),
                "gpu_bytes": max(each["gpu_bytes"] for each in shares),
                "ranks": len(shares),
            }
            print(json.dumps(line), file=self._steps)

    def _account(self) -> dict[str, Any]:
        documents = [
            [len(each["tokens"]), each.get("targets", len(each["tokens"]) - 1)]
            for module, args, kwargs in self._inputs
            for each in examples_in(models.named_arguments(models.uncompiled(module), args, kwargs))
            if "tokens" in each
        ]
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return {
            "documents": documents,
            "resident_bytes": 1024 * int(peak[1]) if peak else 0,
            "gpu_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0,
        }

    def _wait_for_turn(self) -> None:
        turn = [0]
        if own_rank() == 0:
            print(json.dumps({"waiting": True}), file=self._steps)
            turn = [int(self._turns.readline())]
        if self._group is not None:
            dist.broadcast_object_list(turn, 0, self._group)
        self._left = turn[0]
