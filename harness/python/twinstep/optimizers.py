"""Reads a PyTorch optimizer's settings, in a scenario's keys."""

from collections.abc import Mapping
from typing import Any

import torch


def settings_of(optimizer: Any, group: Mapping[str, Any]) -> dict[str, Any] | None:
    """Those of one parameter group; None for an algorithm that the judge does not have."""
    algorithm = _algorithm_of(optimizer, group)
    if algorithm is None:
        return None
    numbers = {key: float(group[key]) for key in ("lr", "eps", "weight_decay")}
    return algorithm | numbers | {"betas": [float(beta) for beta in group["betas"]]}


def _algorithm_of(optimizer: Any, group: Mapping[str, Any]) -> dict[str, Any] | None:
    if any(group.get(key) for key in ("amsgrad", "maximize", "caution", "trust_clip")):
        return None
    if isinstance(optimizer, torch.optim.AdamW):
        return {"name": "adamw"}
    if isinstance(optimizer, torch.optim.Adam):  # whose own decay is added to the gradient
        same = group["weight_decay"] == 0 or group.get("decoupled_weight_decay")
        return {"name": "adamw"} if same else None

    library = type(optimizer).__module__.partition(".")[0]
    if library not in ("timm", "apex") or type(optimizer).__name__ not in ("Lamb", "FusedLAMB"):
        return None
    usual = group["bias_correction"] and group["grad_averaging"]
    if not usual or group.get("decoupled_decay") or not getattr(optimizer, "adam_w_mode", True):
        return None
    every_tensor = group.get("always_adapt") or getattr(optimizer, "use_nvlamb", False)
    lamb = {"name": "lamb", "variant": "optax" if every_tensor else "apex"}
    return lamb | ({"clip_norm": group["max_grad_norm"]} if group["max_grad_norm"] else {})


def updates_of(optimizer: Any, group: Mapping[str, Any], parameter: Any) -> int:
    """The updates that it has made to this tensor."""
    return int(optimizer.state.get(parameter, {}).get("step", group.get("step", 0)))


def moments_of(optimizer: Any, parameters: Mapping[str, Any]) -> list[dict[str, Any]]:
    """m and v by name: zeros before a tensor's first update."""
    states = {name: optimizer.state.get(each, {}) for name, each in parameters.items()}
    return [
        {
            name: state[key].clone() if key in state else torch.zeros_like(parameters[name])
            for name, state in states.items()
        }
        for key in ("exp_avg", "exp_avg_sq")
    ]
