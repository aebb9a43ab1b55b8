"""The library's own model, built from its config in a clean process, which no patch has reached."""

import atexit
import copy
import io
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import torch

from ..watch.dropout import DropoutSwitch
from ..writer import PlainRun
from .arithmetic import RealDouble
from .plain_runs import Loss, PlainRunner, Plan

# Our package's folder is on the path only while it is imported, since it has other neighbours.
_START = """import sys
sys.path.insert(0, sys.argv[1]); import twinstep; del sys.path[0]
from twinstep.oracles.pristine import serve; serve(int(sys.argv[2]))"""


class PristineError(RuntimeError):
    """The library's model cannot stand for this one."""


@dataclass(frozen=True)
class _Request:
    model_class: Any  # classes travel by name, so the clean process gets its own
    config: Any
    adapters: Mapping[str, Any]
    wrapped: bool  # in a PeftModel
    active_adapter: Any
    weights: Mapping[str, Any]
    saved_buffers: Mapping[str, Any]
    buffer_dtypes: Mapping[str, Any]
    matmul_precision: str
    threads: int
    plan: Plan
    asks_for_loss: bool


def _send(connection: Connection, message: Any) -> None:
    data = io.BytesIO()
    torch.save(message, data)
    connection.send_bytes(data.getbuffer())


def _receive(connection: Connection) -> Any:
    return torch.load(io.BytesIO(connection.recv_bytes()), weights_only=False)


@cache
def _worker(_owner: int) -> Connection:
    """One for each process. It ends when its connection closes."""
    ours, theirs = Pipe()
    environment = {key: value for key, value in os.environ.items() if key != "TWINSTEP_RECORD"}
    package_folder = str(Path(__file__).parents[2])
    process = subprocess.Popen(
        [sys.executable, "-c", _START, package_folder, str(theirs.fileno())],
        pass_fds=[theirs.fileno()],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    theirs.close()
    atexit.register(process.wait)
    atexit.register(process.kill)
    return ours


def pristine_runs(model: Any, plan: Plan, loss: Loss | None) -> list[PlainRun]:
    """Raises PristineError."""
    wrapped = type(model).__module__.startswith("peft.")
    base = model.get_base_model() if wrapped else model
    buffers = dict(model.named_buffers(remove_duplicate=False))
    saved = buffers.keys() & model.state_dict().keys()
    request = _Request(
        model_class=type(base),
        config=base.config,
        adapters=getattr(model, "peft_config", {}),
        wrapped=wrapped,
        active_adapter=model.active_adapter if wrapped else None,
        weights=dict(model.named_parameters(remove_duplicate=False)),
        saved_buffers={name: buffers[name] for name in saved},
        buffer_dtypes={name: each.dtype for name, each in buffers.items()},
        matmul_precision="high" if uses_tf32(model) else "highest",
        threads=torch.get_num_threads(),
        plan=replace(plan, replays=[_for_other_code(each, saved) for each in plan.replays]),
        asks_for_loss=loss is not None,
    )
    connection = _worker(os.getpid())
    try:
        _send(connection, request)
        while True:
            kind, content = _receive(connection)
            if kind == "runs":
                runs: list[PlainRun] = content
                return runs
            if kind == "error":
                raise PristineError(content)
            _send(connection, _loss_and_derivative(loss, *content))
    except PristineError:
        raise
    except Exception as error:
        connection.close()
        _worker.cache_clear()
        raise PristineError(str(error) or "its process ended") from error


def uses_tf32(model: Any) -> bool:
    matmul = torch.backends.cuda.matmul
    on_gpu = next(model.parameters()).is_cuda
    return bool(on_gpu and (getattr(matmul, "fp32_precision", "") == "tf32" or matmul.allow_tf32))


def _for_other_code(replay: Any, saved: set[str]) -> Any:
    # Buffers that are computed from the config, such as rotary frequencies, are the library's own.
    prefix = f"{replay.path}." if replay.path else ""
    kept = {name: each for name, each in replay.buffers.items() if prefix + name in saved}
    return replace(replay, buffers=kept, sizes={})


def _loss_and_derivative(loss: Any, logits: Any, targets: Any, upstream: Any) -> Any:
    with torch.enable_grad(), RealDouble() if logits.dtype == torch.float64 else ExitStack():
        losses = loss(logits.requires_grad_(), targets)
        return (
            losses.detach()
            if upstream is None
            else torch.autograd.grad(losses, logits, upstream)[0]
        )


def _remote_loss(connection: Connection) -> Loss:
    """The user's function cannot travel, so it is called where it is."""

    def ask(*content: Any) -> Any:
        with torch.utils._python_dispatch._disable_current_modes():
            _send(connection, ("loss", content))
            return _receive(connection)

    class Remote(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, logits: Any, targets: Any) -> Any:
            context.inputs = logits.detach(), targets
            return ask(*context.inputs, None)

        @staticmethod
        def backward(context: Any, upstream: Any) -> Any:
            return ask(*context.inputs, upstream), None

    loss: Loss = Remote.apply
    return loss


def _build(request: _Request) -> Any:
    config = copy.deepcopy(request.config)
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = "eager"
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

    def shapes(tensors: Any) -> dict[str, Any]:
        return {name: (each.shape, each.is_floating_point()) for name, each in tensors}

    own, theirs = (
        shapes(model.named_parameters(remove_duplicate=False)),
        shapes(request.weights.items()),
    )
    if different := [name for name in own | theirs if own.get(name) != theirs.get(name)]:
        raise PristineError(f"the two differ in {different[0]}")
    for name, buffer in model.named_buffers(remove_duplicate=False):
        owner, _, key = name.rpartition(".")
        value = request.saved_buffers.get(
            name, buffer.to(request.buffer_dtypes.get(name, buffer.dtype))
        )
        model.get_submodule(owner)._buffers[key] = value
    return model


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    dropout = DropoutSwitch(ExitStack())
    while True:
        try:
            request = _receive(connection)
            torch.set_num_threads(request.threads)
            torch.set_float32_matmul_precision(request.matmul_precision)
            model = _build(request)
            dropout.turn_off(model)
            loss = _remote_loss(connection) if request.asks_for_loss else None
            _send(
                connection,
                ("runs", PlainRunner(model, request.weights, loss=loss).runs(request.plan)),
            )
        except (EOFError, ConnectionError):
            return
        except Exception as error:
            _send(
                connection,
                ("error", str(error) if isinstance(error, PristineError) else repr(error)),
            )
