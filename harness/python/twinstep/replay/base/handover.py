"""What a script's trace holds beside its tensors, when another run is to be compared with it."""

import hashlib
import json
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ...capture.options import Options
from ...capture.shares import Share
from ...capture.step import Step
from ...support import models
from ...support.draws import Draws
from ...trace.tensor_file import bytes_of
from ..modules.evidence import replays_of
from .examples import examples_of, loss_of


def header_of(model: torch.nn.Module, options: Options) -> dict[str, Any]:
    first_names = {each: name for name, each in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    header: dict[str, Any] = {
        "against": options.against,
        "tied": {name: first_names[each] for name, each in every if name != first_names[each]},
    }
    if models.is_causal_language_model(model):  # for counting FLOPs
        header["config"] = json.loads(model.config.to_json_string(use_diff=False))
    return header


def evidence_of(
    step: Step, shares: Sequence[Share], trained: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    backwards = [backward for each in shares for backward in each.backwards]
    uses = [use for each in backwards for use in each.uses]
    updates = {name: step.updates[each] for name, each in trained.items() if each in step.updates}

    def is_narrow(*tensors: torch.Tensor) -> bool:
        return any(each.dtype in models.NARROW for each in tensors)

    return {
        "examples": examples_of(shares),
        "backward_loss": loss_of(shares, step.loss_scale),
        "by_hand": step.by_hand,
        "undecided": step.ambiguity or None,
        "draws": _digest_of([use.draws for use in uses]),
        "hidden_draws": any(use.draws.hidden for use in uses),
        "sampled": any(each.follows_inference for each in backwards),
        "on_gpu": torch.cuda.is_initialized(),
        "narrow": {
            "weights": step.compute_format is not None
            or step.reduce_format is not None
            or is_narrow(*trained.values()),
            "loss": any(each.narrow_softmax or each.narrow_loss for each in backwards),
            "norms": any(each.narrow_norm for each in backwards),
            "updates": [
                name
                for name, each in updates.items()
                if is_narrow(each.weights, *each.slots_after.values())
            ],
            "update_products": [
                name
                for name, each in updates.items()
                if each.settings["name"] == "muon" or trained[name] in step.narrow_updates
            ],
        },
    }


def _digest_of(passes: Sequence[Draws]) -> str:
    digest = hashlib.sha256()
    for draw in (draw for draws in passes for draw in draws.drawn):
        dense = draw.values.contiguous()
        digest.update(bytes_of(dense))
    return digest.hexdigest()


def keep_taps(step: Step, working: torch.dtype, folder: Path, number: int) -> None:
    """For base, which holds its modules against them. `number` counts the recorded steps from 0."""
    assert step.heard is not None
    passes = [each for each in replays_of(step.heard) if not each[0].path]
    with suppress(pickle.PicklingError, AttributeError, TypeError):  # of a pass's own arguments
        torch.save((passes, working, step.compute_format), folder / "taps.partial")
        (folder / "taps.partial").replace(folder / f"taps-{number}.pt")
