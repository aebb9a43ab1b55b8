"""Reads a PyTorch optimizer's settings and state, in a trace's names."""

from collections.abc import Mapping
from typing import Any

import torch

from .copies import Copies
from .layouts.parts import local

Settings = dict[str, Any]

_OTHER_FORMULAS = ("amsgrad", "maximize", "caution", "trust_clip")
# Each slot of a trace, under the names that libraries give it.
_SLOTS = {
    "m": ("exp_avg", "momentum_buffer", "state1"),
    "v": ("exp_avg_sq", "variance", "state2"),
    "v_row": ("row_var", "exp_avg_sq_row"),
    "v_col": ("col_var", "exp_avg_sq_col"),
}
_BITSANDBYTES_BLOCK = 256


def inner_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Without accelerate's, Lightning's or DeepSpeed's wrapper."""
    while type(optimizer).__module__.startswith(
        ("accelerate.", "lightning.", "pytorch_lightning.", "deepspeed.runtime.")
    ) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def is_trained(tensor: torch.Tensor) -> bool:
    """Of an optimizer's tensors. A master copy needs no gradient, and is given one."""
    return bool(tensor.requires_grad or tensor.grad is not None)


def description_of(optimizer: torch.optim.Optimizer) -> str:
    options = [
        key for key in _OTHER_FORMULAS if any(each.get(key) for each in optimizer.param_groups)
    ]
    return " with ".join([type(optimizer).__name__, *options])


def _comes_from(optimizer: torch.optim.Optimizer, library: str, *names: str) -> bool:
    return any(
        each.__module__.partition(".")[0] == library and each.__name__ in names
        for each in type(optimizer).__mro__
    )


def settings_of(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], parameter: torch.Tensor
) -> Settings:
    """Those of one tensor. The name is "other" for an algorithm that the judge does not have."""
    numbers = {"lr": float(group.get("lr") or 0)}
    readers = (_sgd, _muon, _adafactor, _lamb, _adam)
    found = next(filter(None, (read(optimizer, group, parameter) for read in readers)), None)
    if found is None or any(group.get(key) for key in _OTHER_FORMULAS):
        return {"name": "other"} | numbers
    return found | numbers | {"weight_decay": float(group.get("weight_decay") or 0)}


def _sgd(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], _: torch.Tensor
) -> Settings | None:
    if not isinstance(optimizer, torch.optim.SGD):
        return None
    return {"name": "sgd"} | {key: group[key] for key in ("momentum", "dampening", "nesterov")}


def _muon(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], _: torch.Tensor
) -> Settings | None:
    if not _comes_from(optimizer, "torch", "Muon"):
        return None
    keys = ("momentum", "nesterov", "eps", "ns_steps", "ns_coefficients", "adjust_lr_fn")
    return {"name": "muon"} | {key: group[key] for key in keys}


def _adafactor(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], parameter: torch.Tensor
) -> Settings | None:
    if _comes_from(optimizer, "torch", "Adafactor"):
        eps, least = group["eps"]
        return {
            "name": "adafactor",
            "eps": torch.finfo(parameter.dtype).eps if eps is None else eps,
            "beta2_decay": group["beta2_decay"],
            "largest_rms": group["d"],
            "least_weight_rms": least,
        }
    if not _comes_from(optimizer, "transformers", "Adafactor"):
        return None
    if group["relative_step"] or group["scale_parameter"] or group["beta1"] is not None:
        return None
    return {
        "name": "adafactor",
        "eps": group["eps"][0],
        "beta2_decay": group["decay_rate"],
        "largest_rms": group["clip_threshold"],
    }


def _moments(group: Mapping[str, Any]) -> Settings:
    return {"betas": [float(beta) for beta in group["betas"]], "eps": float(group["eps"])}


def _lamb(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], _: torch.Tensor
) -> Settings | None:
    if not (_comes_from(optimizer, "timm", "Lamb") or _comes_from(optimizer, "apex", "FusedLAMB")):
        return None
    usual = group["bias_correction"] and group["grad_averaging"]
    if not usual or group.get("decoupled_decay") or not getattr(optimizer, "adam_w_mode", True):
        return {"name": "other"}
    every_tensor = group.get("always_adapt") or getattr(optimizer, "use_nvlamb", False)
    lamb = {"name": "lamb", "variant": "optax" if every_tensor else "apex"} | _moments(group)
    return lamb | ({"clip_norm": group["max_grad_norm"]} if group["max_grad_norm"] else {})


def _adam(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], _: torch.Tensor
) -> Settings | None:
    betas = group.get("betas")
    if (
        not isinstance(betas, tuple | list)
        or len(betas) != 2
        or not isinstance(group.get("eps"), float | int)
    ):
        return None
    settings = {"name": "adamw"} | _moments(group)
    if isinstance(optimizer, torch.optim.AdamW):
        return settings
    if isinstance(optimizer, torch.optim.Adam):
        decoupled = not group["weight_decay"] or group.get("decoupled_weight_decay")
        return settings if decoupled else settings | {"name": "adam"}
    if (
        _comes_from(optimizer, "bitsandbytes", "Optimizer2State")
        and optimizer.optimizer_name == "adam"
    ):
        return settings | {"state_block": _BITSANDBYTES_BLOCK}
    if _comes_from(optimizer, "torchao", "AdamW8bit", "Adam8bit", "_AdamW"):
        name = "adamw" if optimizer.is_adamw else "adam"
        quantized = (
            {}
            if _comes_from(optimizer, "torchao", "_AdamW")
            else {"state_block": optimizer.block_size}
        )
        return settings | {"name": name} | quantized
    if type(optimizer).__module__.startswith("torch.optim."):  # NAdam, RAdam, Adamax
        return None
    return settings | {"guessed": True}


def slot_named(key: str) -> str:
    """A trace's name for a key of an optimizer's state."""
    return next((slot for slot, keys in _SLOTS.items() if key in keys), key)


def updates_of(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], parameter: torch.Tensor
) -> int:
    """The updates that it has made to this tensor. SGD's state tells only whether there was one."""
    state = optimizer.state.get(parameter, {})
    return int(state.get("step", group.get("step", state.get("momentum_buffer") is not None)))


def slots_of(
    optimizer: torch.optim.Optimizer, settings: Settings, parameter: torch.Tensor, copies: Copies
) -> dict[str, torch.Tensor]:
    """By slot: zeros before a tensor's first update. A guessed optimizer may show none."""
    if settings["name"] == "adafactor":
        wanted: tuple[str, ...] = ("v",) if parameter.dim() < 2 else ("v_row", "v_col")
    elif settings["name"] in ("sgd", "muon"):
        wanted = ("m",) if settings["name"] == "muon" or settings["momentum"] else ()
    else:
        wanted = () if settings["name"] == "other" else ("m", "v")
    state, slots = optimizer.state.get(parameter, {}), {}
    for slot in wanted:
        shape = list(parameter.shape)
        if slot in ("v_row", "v_col"):
            shape[-1 if slot == "v_row" else -2] = 1
        key = next((key for key in (*_SLOTS[slot], slot) if torch.is_tensor(state.get(key))), None)
        if key is not None and state[key].numel() == torch.Size(shape).numel():
            slots[slot] = copies.weights(parameter, _dequantized(state, key).reshape(shape))
        elif not settings.get("guessed"):
            same = shape == list(parameter.shape)  # and then sharded as it is
            slots[slot] = (
                copies.weights(parameter, parameter).zero_() if same else parameter.new_zeros(shape)
            )
    return slots


def _dequantized(state: Mapping[str, torch.Tensor], key: str) -> torch.Tensor:
    value = state[key]
    if value.dtype == torch.uint8:  # bitsandbytes: codes, and each block's largest value
        scales = state[f"absmax{key[-1]}"].repeat_interleave(_BITSANDBYTES_BLOCK)[: value.numel()]
        return state[f"qmap{key[-1]}"][value.flatten().long()] * scales
    return value if type(local(value)) is torch.Tensor else value.dequantize()
