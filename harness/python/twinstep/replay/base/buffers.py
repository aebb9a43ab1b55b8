"""Holds head's buffers against base's, after each step that both began with the same ones."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from ...capture.layouts.parts import local
from ...capture.shares import Share
from ...support.call_sites import definition_of
from ...trace.findings import Law
from .matching import nearest_name

_LEAST_ROUNDOFF = 2**-14  # of a statistic behind many layers, in fp32


def saved_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those of floats that a checkpoint has."""
    return {
        f"{path}.{key}".lstrip("."): local(each)
        for path, module in model.named_modules()
        for key, each in module._buffers.items()
        if each is not None and each.is_floating_point() and each.layout == torch.strided
        if key not in module._non_persistent_buffers_set
    }


def buffers_file(folder: Path, number: int | None) -> Path:
    """After that step, counted from 0; or else before the first."""
    return folder / f"buffers-{'first' if number is None else number}.pt"


def state_before_passes(share: Share) -> dict[str, torch.Tensor]:
    """Buffers, and frozen parameters that a pass changes, as the step's first pass found each."""
    uses = [use for backward in share.backwards for use in backward.uses]
    return {
        f"{use.module}.{name}".lstrip("."): each
        for use in reversed(uses)
        for name, each in use.buffers.items()
    }


def keep_first_buffers(
    model: torch.nn.Module, first: Mapping[str, torch.Tensor], folder: Path
) -> None:
    buffers = {name: first.get(name, each).cpu() for name, each in saved_buffers(model).items()}
    torch.save(buffers, buffers_file(folder, None))


def keep_buffers(model: torch.nn.Module, folder: Path, number: int) -> None:
    buffers = {name: each.cpu() for name, each in saved_buffers(model).items()}
    torch.save(buffers, buffers_file(folder, number))


def compare_and_take(model: torch.nn.Module, folder: Path, number: int, unit: float) -> list[Law]:
    """Of base, after that step. Its first began from its own, which may rightly be other ones."""
    heads, own = torch.load(buffers_file(folder, number)), saved_buffers(model)
    pairs = {name: (each, heads.get(nearest_name(name, list(heads)))) for name, each in own.items()}
    pairs = {
        name: (each, found.to(each))
        for name, (each, found) in pairs.items()
        if found is not None and found.shape == each.shape
    }
    laws = list(_laws(model, pairs, max(unit, _LEAST_ROUNDOFF))) if number else []
    for each, found in pairs.values():
        each.data.copy_(found)  # unseen by autograd: a GAN's backward may still be to come
    return laws


def _laws(
    model: torch.nn.Module, pairs: dict[str, tuple[torch.Tensor, torch.Tensor]], unit: float
) -> Iterator[Law]:
    """A mean's noise goes with the spread, so each is measured against all of its module's."""
    sizes: dict[str, float] = {}
    for name, (each, _) in pairs.items():
        path = name.rpartition(".")[0]
        sizes[path] = sizes.get(path, 0) + float(each.double().nan_to_num(0, 0, 0).square().sum())
    for name, (each, found) in pairs.items():
        path = name.rpartition(".")[0]
        if error := float((found.double() - each).nan_to_num(0, 0, 0).norm()):
            size, hint = sizes[path] ** 0.5, "both began the step with the same buffers"
            site = definition_of(model.get_submodule(path))
            law = Law("buffers-differ", "state", "buffer", hint, error, unit * size, size)
            yield Law(**vars(law) | {"tensor": name, "site": site})
