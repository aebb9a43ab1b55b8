"""A sharded model's modules as they would be without sharding, around tensors that lie on disk."""

import copy
import tempfile
from types import MethodType

import torch

from ...support import models
from ...trace.tensor_file import bytes_of
from .parts import local

# Attributes that FSDP, DeepSpeed, accelerate and torch.compile leave on a module.
_FOREIGN = ("__composable", "ds_", "_original_", "_flat_param", "_compiled_call_impl")


def skeleton(
    module: torch.nn.Module, made: dict[torch.nn.Module, torch.nn.Module] | None = None
) -> torch.nn.Module:
    """A copy without parameters, hooks and wrappers. It shares all else with the original."""
    made = {} if made is None else made
    while (inner := models.wrapped_by(module)) is not None:
        module = inner
    if module in made:
        return made[module]
    twin = made[module] = object.__new__(models.class_of(module))
    own = vars(twin)
    for key, value in vars(module).items():
        bound = isinstance(value, MethodType) and value.__self__ is module
        if not key.startswith(_FOREIGN):
            own[key] = MethodType(value.__func__, twin) if bound else value
    if "_original_forward" in vars(module):
        own.pop("forward", None)
    own |= {key: copy.copy(each) for key, each in vars(torch.nn.Module()).items() if "hook" in key}
    own["_parameters"] = dict.fromkeys(key for key in module._parameters if key != "_flat_param")
    own["_buffers"] = {key: local(each) for key, each in module._buffers.items()}
    own["_modules"] = {
        key: None if child is None else skeleton(child, made)
        for key, child in module._modules.items()
    }
    return twin


def place(twin: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
    """Makes any module on the way that is not there."""
    *path, key = name.split(".")
    for each in path:
        twin = twin._modules.setdefault(each, torch.nn.Module())
    vars(twin).pop(key, None)  # FSDP1 keeps a view there
    twin._parameters[key] = parameter


def on_disk(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, mapped from a temporary file, so that they need no memory."""
    if tensor.numel() == 0:
        return tensor.cpu()
    dense = tensor.detach().cpu().contiguous()
    with tempfile.TemporaryFile() as file:
        file.write(bytes_of(dense))
        file.flush()
        mapped = torch.from_file(
            f"/proc/self/fd/{file.fileno()}", False, dense.numel(), dtype=dense.dtype
        )
    return mapped.view(dense.shape)
