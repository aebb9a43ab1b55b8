"""What the recorder needs to know about modules: wrappers, libraries, inputs and outputs."""

import copy
import dataclasses
import gc
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch

NARROW = (torch.bfloat16, torch.float16)
# The attributes under which wrappers keep a module.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def class_of(module: torch.nn.Module) -> type[torch.nn.Module]:
    """fully_shard gives a module a new class, derived from its own."""
    bases = type(module).__bases__
    mixed = len(bases) == 2 and bases[0].__module__.startswith("torch.distributed.")
    return bases[1] if mixed and type(module).__module__.startswith("torch.") else type(module)


def without_peft(module: torch.nn.Module) -> torch.nn.Module:
    wrapped = class_of(module).__module__.startswith("peft.") and hasattr(module, "get_base_model")
    return module.get_base_model() if wrapped else module


def is_from_transformers(module: torch.nn.Module) -> bool:
    """One of the library's own models, with or without PEFT around it."""
    own = class_of(without_peft(module))
    return own.__module__.startswith("transformers.") and hasattr(own, "save_pretrained")


def frozen_state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The frozen parameters that its passes may write to, as MoCo's do to its key encoder."""
    every = () if is_from_transformers(module) else module.named_parameters()
    return {
        name: each
        for name, each in every
        if type(each) is torch.nn.Parameter and not each.requires_grad and not each.is_meta
        if each.is_floating_point() and each.layout == torch.strided
    }


def is_causal_language_model(module: torch.nn.Module) -> bool:
    name = class_of(without_peft(module)).__name__
    return is_from_transformers(module) and name.endswith(("ForCausalLM", "LMHeadModel"))


def reads_images(module: torch.nn.Module) -> bool:
    """A causal language model of transformers with a vision tower."""
    if not is_from_transformers(module):
        return False
    whole = without_peft(module)
    writes = class_of(whole).__name__.endswith("ForConditionalGeneration")
    return writes and hasattr(whole.config, "vision_config") and not whole.config.is_encoder_decoder


def is_ddp(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.parallel.DistributedDataParallel)


def is_deepspeed_engine(module: torch.nn.Module) -> bool:
    return any(each.__name__ == "DeepSpeedEngine" for each in type(module).__mro__)


def instances_of(library: str, name: str) -> list[Any]:
    """The living objects of a class. None if the script has not imported its module."""
    wanted = getattr(sys.modules.get(library), name, None)
    return [each for each in gc.get_objects() if wanted in type(each).__mro__] if wanted else []


def format_named_in(text: str) -> torch.dtype | None:
    return torch.bfloat16 if "bf16" in text else torch.float16 if "fp16" in text else None


def wrapped_by(module: torch.nn.Module) -> torch.nn.Module | None:
    """What a wrapper of FSDP1, of checkpointing or of torch.compile holds."""
    return next((module._modules[key] for key in _WRAPPED if key in module._modules), None)


def plain_name(name: str) -> str:
    """Of a module or a tensor, without those wrappers."""
    return ".".join(each for each in name.split(".") if each and each not in _WRAPPED)


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return module._orig_mod if "_orig_mod" in module._modules else module


def shell_content(module: torch.nn.Module) -> torch.nn.Module | None:
    """What DDP, FSDP1, DeepSpeed or Lightning's Fabric holds, or a transformers model inside a
    module that trains nothing else."""
    if type(module).__name__ == "_FabricModule":
        return module._forward_module
    if is_ddp(module) or is_deepspeed_engine(module):
        return module.module
    if "_fsdp_wrapped_module" in module._modules:
        return module._fsdp_wrapped_module
    if is_from_transformers(module) or uncompiled(module) is not module:
        return None
    trained = {each for each in module.parameters() if each.requires_grad}
    for inner in module.modules():
        if is_from_transformers(inner) and trained and trained <= set(inner.parameters()):
            return inner
    return None


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    module = uncompiled(module)
    inner = shell_content(module)
    return module if inner is None else unwrapped(inner)


def hook_first(
    stack: ExitStack, parameter: torch.Tensor, hook: Callable[[torch.Tensor | None], None]
) -> None:
    """It sees the gradient before the hooks that the parameter has."""
    theirs = dict(parameter._backward_hooks or {})
    if theirs:
        parameter._backward_hooks.clear()
    stack.callback(parameter.register_hook(hook).remove)
    parameter._backward_hooks.update(theirs)


def trainable_parameters() -> list[torch.Tensor]:
    """Of every module of this process."""
    every = (each for module in _all_modules() for each in module.parameters(recurse=False))
    return list(dict.fromkeys(each for each in every if each.requires_grad))


def _all_modules() -> list[torch.nn.Module]:
    modules = (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module))
    return [each for each in modules if "_modules" in vars(each)]


def find_model(
    called: Collection[torch.nn.Module], trained: Collection[torch.Tensor]
) -> torch.nn.Module:
    """One module that holds the `trained` tensors, if need be a new one around several."""
    wanted = set(trained)
    outermost = _outermost(called)
    if len(outermost) == 1 and wanted <= set(outermost[0].parameters()):
        return outermost[0]
    owners = [each for each in _all_modules() if wanted & set(each.parameters())]
    order = {each: number for number, each in enumerate(trained)}

    def rank_of(part: torch.nn.Module) -> tuple[object, ...]:
        """Alike in two scripts, whatever the order in which they make or call their models."""
        numbers = (order[each] for each in part.parameters() if each in order)
        shapes = [each.shape for each in part.parameters()]
        return type(part).__name__, shapes, min(numbers, default=len(order))

    parts = sorted(_outermost([*map(unwrapped, owners), *called]), key=rank_of)
    loose = [each for each in trained if not any(each in set(part.parameters()) for part in parts)]
    if len(parts) == 1 and not loose:
        return parts[0]
    named = {f"{type(part).__name__}{i}": part for i, part in enumerate(parts)}
    model = torch.nn.ModuleDict(named)
    model._parameters.update({f"tensor{i}": each for i, each in enumerate(loose)})
    return model


def _outermost(modules: Collection[torch.nn.Module]) -> list[torch.nn.Module]:
    inner = {each for module in modules for each in module.modules() if each is not module}
    return [each for each in dict.fromkeys(modules) if each not in inner]


def named_arguments(
    module: torch.nn.Module, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> dict[str, object]:
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def is_stand_in(tensor: torch.Tensor) -> bool:
    """PyTorch's CausalBias, or a lazy module's tensor before its first call. It has no values."""
    is_lazy = torch.nn.parameter.is_lazy(tensor)
    return is_lazy or type(tensor).__module__ == "torch.nn.attention.bias"


def outputs_of(module: torch.nn.Module, output: object) -> dict[str, torch.Tensor]:
    """What a call returned, and what it left in attributes for the loss, as routers do."""
    left = {
        f"self.{path}.{key}": each
        for path, inner in module.named_modules()
        for key, each in vars(inner).items()
        if type(each) is torch.Tensor and each.grad_fn is not None and each.numel() == 1
    }
    return dict(tensors_in(output)) | left


def tensors_in(value: object, key: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested containers, each with its path, such as "hidden_states.2"."""
    if torch.is_tensor(value):
        yield from [(key, value)] * (not is_stand_in(value))
        return
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, tuple | list):
        items = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif dataclasses.is_dataclass(value):
        items = [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
    else:
        return
    for name, item in items:
        yield from tensors_in(item, f"{key}.{name}" if key else str(name))


def logits_key(outputs: Mapping[str, torch.Tensor]) -> str | None:
    """The output called logits; or else, where outputs have no names, the first with rows."""
    if "logits" in outputs:
        return "logits"
    if "last_hidden_state" in outputs or "loss" in outputs:
        return None
    fit = (key for key, each in outputs.items() if each.is_floating_point() and each.dim() > 1)
    return next(fit, None)


def copied(
    value: Any, convert: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
) -> Any:
    """With each tensor cloned, since a loop may reuse its buffers."""
    if torch.is_tensor(value) and not is_stand_in(value):
        return convert(value.detach().clone())
    if type(value) in (tuple, list):
        return type(value)(copied(each, convert) for each in value)
    if type(value) is dict:
        return {key: copied(each, convert) for key, each in value.items()}
    return value


def replaced(value: Any, stand_ins: Mapping[int, torch.Tensor]) -> Any:
    """With each tensor whose id is there replaced. Containers that hold none stay as they are."""
    if torch.is_tensor(value):
        return stand_ins.get(id(value), value)
    if not any(id(each) in stand_ins for _, each in tensors_in(value)):
        return value
    if isinstance(value, tuple | list):
        items = [replaced(each, stand_ins) for each in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    result = copy.copy(value)
    if isinstance(value, Mapping):
        for key, each in value.items():
            result[key] = replaced(each, stand_ins)
        return result
    for each in dataclasses.fields(value):
        object.__setattr__(result, each.name, replaced(getattr(value, each.name), stand_ins))
    return result
