"""Saves a recorded step's code and inputs, for a case."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch.optim import Optimizer

from ..capture.optimizer_copies import parameters_of
from ..capture.shares import Share
from ..capture.step import Step
from ..case.material import save_material, save_plain_model
from .step_oracle import weights_as_before


def save_step(
    folder: Path,
    step: Step,
    shares: Sequence[Share],
    model: torch.nn.Module,
    names: Mapping[torch.Tensor, str],
    copies: Mapping[Optimizer, Optimizer | None],
    reference: torch.nn.Module | Callable[[], torch.nn.Module] | None,
) -> None:
    uses = [use for share in shares for backward in share.backwards for use in backward.uses]
    calls = [(model.get_submodule(each.module), each.module, each) for each in uses]
    optimizers = {
        copy: [names.get(each, "") for each in parameters_of(optimizer)]
        for optimizer, copy in copies.items()
        if copy is not None
    }
    with weights_as_before(step) if step.sample is None else ExitStack():
        save_material(folder, calls, step.heard.functions if step.heard else (), optimizers)
    if reference is not None:
        is_built = isinstance(reference, torch.nn.Module)
        with torch.random.fork_rng(devices=[]):
            save_plain_model(folder, (lambda: reference) if is_built else reference)
