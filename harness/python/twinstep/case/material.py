"""Saves what a case may be made of, from within the script's process."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from ..capture.evidence import Use
from ..capture.modules.functions import FunctionCall
from ..capture.optimizer_copies import parameters_of
from .pickling import patches_of, pickled
from .programs import Case

#: The module that was called, its path in the model, and the call.
Call = tuple[torch.nn.Module, str, Use]


def _try_to_save(make: Callable[[], object], file: Path) -> None:
    """What cannot be pickled is left out, and the case then holds recorded values."""
    with suppress(Exception):  # pickling runs the user's code
        torch.save(make(), file.with_suffix(".partial"))
        file.with_suffix(".partial").replace(file)


def save_plain_model(folder: Path, build: Callable[[], torch.nn.Module]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _try_to_save(lambda: pickled(model := build(), patches_of(model)), folder / "plain.pt")


def _calls_of(module: torch.nn.Module, calls: Sequence[Call]) -> Case:
    own = [(path, use) for each, path, use in calls if each is module]
    inputs = [((use.args, use.kwargs), use.autocast) for _, use in own]
    return Case(code=pickled(module, patches_of(module)), path=own[0][0], inputs=inputs)


def _function_call(call: FunctionCall) -> Case:
    inputs, tracked = (call.args, call.kwargs), list(call.tracked)
    code = pickled(call.function, [])
    return Case(code=code, inputs=inputs, tracked=tracked, device=call.device)


def _update(optimizer: torch.optim.Optimizer, names: Sequence[str]) -> Case:
    gradients = [each.grad for each in parameters_of(optimizer)]
    return Case(code=pickled(optimizer, []), names=names, gradients=gradients)


def save_material(
    folder: Path,
    calls: Sequence[Call] = (),
    functions: Sequence[FunctionCall] = (),
    optimizers: Mapping[torch.optim.Optimizer, Sequence[str]] | None = None,
) -> None:
    """`optimizers` are copies from before the update, each with its tensors' names."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "python").write_text(sys.executable)
    for number, module in enumerate(dict.fromkeys(each for each, _, _ in calls)):
        _try_to_save(partial(_calls_of, module, calls), folder / f"module-{number}.pt")
    for number, call in enumerate(functions):
        _try_to_save(partial(_function_call, call), folder / f"function-{number}.pt")
    for number, (optimizer, names) in enumerate((optimizers or {}).items()):
        _try_to_save(partial(_update, optimizer, names), folder / f"optimizer-{number}.pt")
