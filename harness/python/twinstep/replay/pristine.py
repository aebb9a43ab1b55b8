"""The library's own model, built from its config in a clean process, which no patch has reached."""

import atexit
import copy
import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import torch

from ..capture.interception import make_draws_visible
from ..capture.modules.taps import Taps
from ..capture.options import Loss
from ..capture.sampling.kinds import Kind
from ..support import models, quantized
from ..support.formats import uses_tf32
from ..support.heap import trim_heap
from ..support.patching import wrap
from ..trace.measures import Measure
from ..trace.writer import PlainRun
from .arithmetic import RealDouble
from .model import PlainRunner, Plan, Replay
from .modules.hollow import hollow_out, without_matrices

# Our package's folder is on the path only while it is imported, since it has other neighbours.
_START = """import sys
sys.path.insert(0, sys.argv[1]); import twinstep; del sys.path[0]
from twinstep.replay.pristine import serve; serve(int(sys.argv[2]))"""

# Else glibc maps each large tensor anew, and a third of the time goes into page faults.
_REUSED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


class PristineError(RuntimeError):
    """The library's model cannot stand for this one."""


@dataclass(frozen=True)
class Hollow:
    """Asks for a twin on the host, without the matrices of these layers."""

    kinds: Mapping[str, Kind]
    weights: Mapping[str, torch.Tensor]  # by every name; those matrices are on the meta device


@dataclass(frozen=True)
class _Request:
    model_class: type[torch.nn.Module]  # classes travel by name, so the clean process gets its own
    config: Any
    adapters: Mapping[str, Any]
    wrapped: bool  # in a PeftModel
    active_adapter: str | None
    weights: Mapping[str, torch.Tensor]
    saved_buffers: Mapping[str, torch.Tensor]
    buffer_dtypes: Mapping[str, torch.dtype]
    #: by embedding; a Trainer may change the config's afterwards
    padding_tokens: Mapping[str, int | None]
    rates: Mapping[str, Mapping[str, float]]  # of dropout, by module; TRL sets them to 0
    matmul_precision: str
    threads: int
    #: What to run: a plan, or else these passes' modules.
    plan: Plan
    runs: Sequence[int]  # their numbers
    passes: Sequence[tuple[Replay, Taps]]
    asks_for_loss: bool
    hollow_layers: Mapping[str, Kind]
    operands: Mapping[str, quantized.Operands]


def _send(connection: Connection, message: object) -> None:
    """Through a file, which the other end maps and removes."""
    with tempfile.NamedTemporaryFile(suffix=".pt", delete=False) as file:
        torch.save(message, file)
    connection.send_bytes(os.fsencode(file.name))


def _receive(connection: Connection) -> Any:
    file = Path(os.fsdecode(connection.recv_bytes()))
    try:
        return torch.load(file, weights_only=False, mmap=True)
    finally:
        file.unlink()


_workers = ExitStack()
atexit.register(_workers.close)
os.register_at_fork(after_in_child=_workers.pop_all)


@cache
def _worker(_owner: int, on_the_host: bool) -> Connection:
    """One for each process. It ends when its connection closes."""
    ours, theirs = Pipe()
    environment = {key: value for key, value in os.environ.items() if key != "TWINSTEP_RECORD"}
    if on_the_host:  # transformers then chooses no kernel that needs a GPU
        environment["CUDA_VISIBLE_DEVICES"] = ""
    package_folder = str(Path(__file__).parents[2])
    trim_heap()  # the step's activations are free by now, and the worker needs the room
    process = subprocess.Popen(
        [sys.executable, "-c", _START, package_folder, str(theirs.fileno())],
        pass_fds=[theirs.fileno()],
        env=_REUSED_MEMORY | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    theirs.close()
    _workers.callback(process.wait)
    _workers.callback(process.kill)
    return ours


def release_workers() -> None:
    """The next request starts another."""
    _workers.close()
    _worker.cache_clear()


def pristine_runs(
    model: torch.nn.Module, loss: Loss | None, plan: Plan, runs: Sequence[int]
) -> list[PlainRun]:
    """The plain runs of those numbers. Raises PristineError."""
    return _ask(model, plan, runs, (), loss)


def pristine_modules(
    model: torch.nn.Module,
    passes: Sequence[tuple[Replay, Taps]],
    working: torch.dtype,
    hollow: Hollow | None = None,
) -> list[Measure]:
    """Measures those passes' modules against the library's. Raises PristineError."""
    return _ask(model, Plan((), (), working), (), passes, None, hollow)


def _ask(
    model: torch.nn.Module,
    plan: Plan,
    runs: Sequence[int],
    passes: Sequence[tuple[Replay, Taps]],
    loss: Loss | None,
    hollow: Hollow | None = None,
) -> list[Any]:
    base = models.without_peft(model)
    wrapped = base is not model
    modules = {models.plain_name(path): each for path, each in model.named_modules()}
    buffers, saved = {}, set()
    for path, module in model.named_modules(remove_duplicate=False):
        for key, each in module.named_buffers(recurse=False, remove_duplicate=False):
            buffers[name := models.plain_name(f"{path}.{key}")] = each.cpu() if hollow else each
            saved |= set() if key in module._non_persistent_buffers_set else {name}
    request = _Request(
        model_class=models.class_of(base),
        config=base.config,
        adapters=getattr(model, "peft_config", {}),
        wrapped=wrapped,
        active_adapter=model.active_adapter if wrapped else None,
        weights=hollow.weights if hollow else quantized.plain_weights(model),
        saved_buffers={name: buffers[name] for name in saved},
        buffer_dtypes={name: each.dtype for name, each in buffers.items()},
        padding_tokens={
            path: each.padding_idx
            for path, each in modules.items()
            if isinstance(each, torch.nn.Embedding)
        },
        rates={path: _rates_of(each) for path, each in modules.items()},
        matmul_precision="high" if uses_tf32(model) else "highest",
        threads=torch.get_num_threads(),
        plan=replace(plan, replays=[_for_other_code(each, saved) for each in plan.replays]),
        runs=runs,
        passes=[(_for_other_code(each, saved), taps) for each, taps in passes],
        asks_for_loss=loss is not None,
        hollow_layers=hollow.kinds if hollow else {},
        operands={
            path: found for path, e in modules.items() if (found := quantized.operands_of(e))
        },
    )
    connection = _worker(os.getpid(), hollow is not None)
    try:
        _send(connection, request)
        while True:
            kind, content = _receive(connection)
            if kind == "runs":
                answer: list[Any] = content
                return answer
            if kind == "error":
                raise PristineError(content)
            assert loss is not None
            _send(connection, _loss_and_derivative(loss, *content))
    except PristineError:
        raise
    except Exception as error:
        connection.close()
        _worker.cache_clear()
        raise PristineError(str(error) or "its process ended") from error


def _rates_of(module: torch.nn.Module) -> dict[str, float]:
    named = {key: each for key, each in vars(module).items() if "drop" in key or key == "p"}
    return {key: each for key, each in named.items() if type(each) in (int, float)}


def _for_other_code(replay: Replay, saved: set[str]) -> Replay:
    # Buffers that are computed from the config, such as rotary frequencies, are the library's own.
    prefix = f"{replay.path}." if replay.path else ""
    kept = {name: each for name, each in replay.buffers.items() if prefix + name in saved}
    return replace(replay, buffers=kept, sizes={}, same_code=False)


def _loss_and_derivative(
    loss: Loss, logits: torch.Tensor, targets: torch.Tensor, upstream: torch.Tensor | None
) -> torch.Tensor:
    with torch.enable_grad(), RealDouble() if logits.dtype == torch.float64 else ExitStack():
        losses = loss(logits.requires_grad_(), targets)
        return (
            losses.detach()
            if upstream is None
            else torch.autograd.grad(losses, logits, upstream)[0]
        )


def _remote_loss(connection: Connection) -> Loss:
    """The user's function cannot travel, so it is called where it is."""

    def ask(*content: torch.Tensor | None) -> torch.Tensor:
        with torch.utils._python_dispatch._disable_current_modes():
            _send(connection, ("loss", content))
            return _receive(connection)

    class Remote(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            context.inputs = logits.detach(), targets
            return ask(*context.inputs, None)

        @staticmethod
        def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
            return ask(*context.inputs, upstream), None

    loss: Loss = Remote.apply
    return loss


def _without_initialisation() -> ExitStack:
    """The weights will be the subject's, and drawing others takes longer than a pass."""

    def draw(
        original: Callable[..., torch.Tensor], tensor: torch.Tensor, *args: object, **kwargs: object
    ) -> torch.Tensor:
        # Other tensors are drawn: a truncated normal draws them until all lie within its bounds.
        skipped = isinstance(tensor, torch.nn.Parameter)
        return tensor if skipped else original(tensor, *args, **kwargs)

    stack = ExitStack()
    for name in ("normal_", "uniform_"):
        wrap(stack, torch.Tensor, name, draw)
    return stack


def _build(request: _Request) -> torch.nn.Module:
    config = copy.deepcopy(request.config)
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = "eager"
    with _without_initialisation():
        model = request.model_class(config)
    for name, adapter in request.adapters.items():
        import peft

        # The weights are the subject's, so no way to initialise them needs to run.
        if getattr(adapter, "init_lora_weights", True) is not True:
            adapter.init_lora_weights = True
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, adapter)
        elif request.wrapped:
            model = peft.get_peft_model(model, adapter, name)
        else:
            peft.inject_adapter_in_model(adapter, model, name)
    if request.wrapped:
        model.set_adapter(request.active_adapter)

    def shapes(tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, tuple[torch.Size, bool]]:
        return {name: (each.shape, each.is_floating_point()) for name, each in tensors}

    own, theirs = (
        shapes(model.named_parameters(remove_duplicate=False)),
        shapes(request.weights.items()),
    )
    if different := [name for name in own | theirs if own.get(name) != theirs.get(name)]:
        raise PristineError(f"the two differ in {different[0]}")
    for path, each in model.named_modules():
        vars(each).update(request.rates.get(path, {}))
        if isinstance(each, torch.nn.Embedding):
            each.padding_idx = request.padding_tokens.get(path, each.padding_idx)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        owner, _, key = name.rpartition(".")
        value = request.saved_buffers.get(
            name, buffer.to(request.buffer_dtypes.get(name, buffer.dtype))
        )
        model.get_submodule(owner)._buffers[key] = value
    hollow_out(model, request.hollow_layers, request.operands)
    return model


def _answer(request: _Request, connection: Connection) -> list[Any]:
    torch.set_num_threads(request.threads)
    torch.set_float32_matmul_precision(request.matmul_precision)
    model, plan = _build(request), request.plan
    gc.freeze()  # else a third of the time goes into looking through the libraries for cycles
    loss = _remote_loss(connection) if request.asks_for_loss else None
    # Beside the noise of 16 bits, fp32 is as true as fp64, in a third of the time.
    wide = torch.float32 if plan.working in models.NARROW else torch.float64
    operands = {} if request.hollow_layers else request.operands
    runner = PlainRunner(model, without_matrices(request.weights), None, loss, wide, operands)
    if request.passes:
        return runner.measure_modules(request.passes, plan.working)
    return [runner.run(plan, number) for number in request.runs]


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    while True:
        try:
            with ExitStack() as stack:
                make_draws_visible(stack)  # as the subject's were
                _send(connection, ("runs", _answer(_receive(connection), connection)))
        except (EOFError, ConnectionError):
            return
        except Exception as error:
            is_ours = type(error) in (PristineError, RuntimeError)
            _send(connection, ("error", str(error) if is_ours else repr(error)))
        # The script goes on, and may need the memory.
        gc.unfreeze()
        gc.collect()
        trim_heap()
