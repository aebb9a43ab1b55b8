"""Writes an update that has passed as a trace, from the elements that were kept of it."""

from pathlib import Path

import torch

from ..capture.layouts.parts import local
from ..capture.optimizers import settings_of, slot_named
from ..trace.writer import TraceWriter
from .readings import WEIGHTS, Elements, Track


def write_last_update(track: Track, folder: Path) -> bool:
    """False unless the optimizer is known to take each element alone."""
    update = track.last
    if update is None or not update.after:
        return False
    rows = {each: row for row, each in enumerate(track.parameters)}
    names, groups = {}, []
    for group in update.groups:
        for each in (one for one in group["params"] if one in rows):  # type: ignore[attr-defined]
            settings, row = settings_of(track.optimizer, group, each), rows[each]
            is_plain = not {"guessed", "state_block"} & settings.keys()
            if settings["name"] not in ("sgd", "adam", "adamw") or not is_plain:
                return False
            if update.has_gradient[row] and local(each).numel():
                names[row] = track.names[row]
                count = int(update.after["step"][row, 0]) if "step" in update.after else update.step
                groups.append(settings | {"update": max(count, 1), "parameters": [names[row]]})
    if not groups:
        return False

    def named(elements: torch.Tensor) -> dict[str, torch.Tensor]:
        tensors = {row: local(track.parameters[row]) for row in names}
        return {names[r]: elements[r, : e.numel()].to(e.dtype) for r, e in tensors.items()}

    def slots(elements: Elements, suffix: str) -> dict[str, dict[str, torch.Tensor]]:
        moments = (key for key in update.after if slot_named(key) in ("m", "v"))
        zeros = torch.zeros_like(update.gradient)
        return {slot_named(key) + suffix: named(elements.get(key, zeros)) for key in moments}

    header = {key: groups[0][key] for key in ("name", "lr")}
    TraceWriter(folder, optimizer=header, first_step=update.step, replace=True).add_step(
        lr=groups[0]["lr"],
        weights=named(update.before[WEIGHTS]),
        gradient=named(update.gradient),
        updated=named(update.after[WEIGHTS]),
        tensors=slots(update.before, "_before") | slots(update.after, ""),
        groups=groups,
    )
    return True
