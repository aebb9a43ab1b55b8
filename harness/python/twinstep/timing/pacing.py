"""Times or counts a script's steps, and holds it between its turns."""

import json
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, TypedDict

import torch
import torch.distributed as dist
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..capture.passes import PassObserver, PassWatch, autocast_for
from ..counting.step_work import StepWork, Work
from ..recording.script_session import Report
from ..recording.tested import description_of
from ..replay.base.examples import examples_in
from ..support import models
from ..support.patching import wrap
from ..support.ranks import own_rank, side_group
from .modules import ModuleTimes, takes_hooks
from .phases import Phases

#: What is measured beside a step's time. The last two slow it down.
Measure = Literal["phases", "modules", "work"]


class _Share(TypedDict):
    """One rank's part of a step."""

    tokens: int  # with any padding that no mask shows
    has_own_data: bool
    resident_bytes: int
    gpu_bytes: int
    phases: dict[str, float]
    modules: dict[str, float]
    work: Work | None


def _is_first_of_its_peers(model: torch.nn.Module) -> bool:
    """Under tensor parallelism several ranks have the same documents. It cuts along the last
    dimension of the mesh, unless FSDP alone has made that mesh."""
    by_fsdp = any(hasattr(each, "_get_fsdp_state") for each in model.modules())
    meshes = (getattr(each, "device_mesh", None) for each in model.parameters())
    return not any(
        each.get_coordinate()[-1] > 0
        for each in meshes
        if each is not None and (not by_fsdp or (each.mesh_dim_names or [""])[-1] == "tp")
    )


def _weights_of(optimizer: torch.optim.Optimizer) -> set[torch.Tensor]:
    return {each for group in optimizer.param_groups for each in group["params"]}


class Pacer(PassObserver):
    """A step lasts from one update's beginning to the next one's, and so has all of the loop in it.

    Rank 0 reads the number of steps of a turn from the pipe `turns`, and writes a line of JSON for
    each step to the pipe `steps` (harness/workflows/gate/paced_script.cpp).
    """

    def __init__(
        self, scratch: Path, data_ranks: Sequence[int] | None, measure: Measure, report: Report
    ) -> None:
        """The tokens of `data_ranks` are counted; by default, those of all."""
        self._scratch, self._data_ranks, self._report = scratch, data_ranks, report
        self._first: torch.optim.Optimizer | None = None  # the optimizer that marks a step
        self._saw_backward = self._uses_backward = self._ignored = False
        self._inputs: list[tuple[torch.nn.Module, tuple[object, ...], dict[str, object]]] = []
        self._began = 0.0
        self._left = 0  # steps of this turn
        self._group: dist.ProcessGroup | None = None
        self._called: set[torch.nn.Module] = set()
        self._trained: list[torch.nn.Module] = []
        self._precision = torch.float32
        self._phases = Phases()
        self._modules = ModuleTimes() if measure == "modules" else None
        self._work = StepWork() if measure == "work" else None
        if measure == "work":
            os.environ["TORCHDYNAMO_DISABLE"] = "1"  # a compiled graph shows no operators
        # Only the first step, which is not timed, is searched for the model.
        self._search = ExitStack()
        PassWatch(self._search, lambda call, *rest: call(*rest), self)
        wrap(ExitStack(), torch.autograd, "backward", self._backward)
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)

    def wants(self, module: torch.nn.Module) -> bool:
        trains = any(each.requires_grad for each in module.parameters())
        return trains and takes_hooks(module) and models.shell_content(module) is None

    def on_call(self, module: torch.nn.Module) -> None:
        has_weights = next(module.parameters(), None) is not None
        if module not in self._called and has_weights and takes_hooks(module):
            self._called.add(module)
            module.register_forward_pre_hook(self._before_pass, prepend=True, with_kwargs=True)

    def on_pass(self, module: torch.nn.Module) -> bool:
        is_recomputed = torch._C._current_autograd_node() is not None
        if module not in self._trained and not is_recomputed:
            self._trained.append(module)
            self._precision = autocast_for(module) or next(module.parameters()).dtype
            module.register_forward_pre_hook(self._keep_inputs, with_kwargs=True)
            if self._modules is not None:
                self._modules.follow(module)
        return False

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _before_pass(
        self, module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        self._phases.begin("forward")
        if self._work is not None:
            named = models.named_arguments(models.unwrapped(module), args, kwargs)
            self._work.begin_pass(module, named)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _keep_inputs(
        self, module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        self._report("alive", "")
        if torch.is_grad_enabled() and module.training:
            self._inputs.append((module, args, kwargs))

    def _backward(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if not torch.compiler.is_compiling():
            self._saw_backward = self._uses_backward = True
        return original(*args, **kwargs)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._phases.begin("update")
        if self._first is None:
            self._begin(optimizer)
        elif self._marks_a_step(optimizer):
            self._first = optimizer
            self._end_step()
        else:
            return
        if not self._ignored and self._left == 0:
            self._wait_for_turn()
        self._saw_backward, self._inputs = False, []
        self._meet()
        for each in (self._work, self._modules, self._phases):
            if each is not None:
                each.restart()
        self._began = time.perf_counter()

    def _marks_a_step(self, optimizer: torch.optim.Optimizer) -> bool:
        """The first one does, and so does one that is made anew for the same weights."""
        if optimizer is self._first:
            return self._saw_backward or not self._uses_backward
        assert self._first is not None
        return self._saw_backward and _weights_of(optimizer) >= _weights_of(self._first)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _after_update(self, *_: object) -> None:
        self._phases.end_update()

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
            self._describe()
        if self._work is not None:
            self._work.__enter__()

    def _describe(self) -> None:
        for model in map(models.unwrapped, self._trained[:1]):
            trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
            precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(self._precision, "fp32")
            line = {"tested": description_of(model, trained, ()), "precision": precision}
            print(json.dumps(line), file=self._steps)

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
            for rank, share in enumerate(shares):
                share["has_own_data"] = (
                    rank in self._data_ranks if self._data_ranks else share["has_own_data"]
                )
            print(json.dumps({"seconds": seconds, "ranks": shares}), file=self._steps)

    def _account(self) -> _Share:
        phases = self._phases.seconds()
        work = None if self._work is None else self._work.of_step()
        tokens = sum(
            len(each["tokens"])
            for module, args, kwargs in self._inputs
            for each in examples_in(models.named_arguments(models.uncompiled(module), args, kwargs))
            if "tokens" in each
        )
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return _Share(
            tokens=tokens,
            has_own_data=all(map(_is_first_of_its_peers, self._trained)),
            resident_bytes=1024 * int(peak[1]) if peak else 0,
            gpu_bytes=torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0,
            phases=phases,
            modules={} if self._modules is None else self._modules.seconds(),
            work=work,
        )

    def _wait_for_turn(self) -> None:
        turn = [0]
        if own_rank() == 0:
            print(json.dumps({"waiting": True}), file=self._steps)
            turn = [int(self._turns.readline())]
        if self._group is not None:
            dist.broadcast_object_list(turn, 0, self._group)
        self._left = turn[0]
