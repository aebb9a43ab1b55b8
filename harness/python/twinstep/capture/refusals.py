"""The models that cannot be recorded, each with what to do instead."""

import torch

from .options import CannotRecord


def require_one_thread(module: torch.nn.Module) -> None:
    if isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1:
        raise CannotRecord(
            "nn.DataParallel runs copies of the model in threads, which cannot be followed; "
            "start the script with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
        )


def require_no_vmap() -> None:
    """Tensors there hide their batch, so nothing could be kept to judge a module by."""
    levels = torch._C._functorch.get_interpreter_stack() or ()
    kinds = [each.key() for each in levels]
    if torch._C._functorch.TransformType.Vmap in kinds and torch.is_grad_enabled():
        raise CannotRecord(
            "a module is called under torch.vmap, where it cannot be judged; call it in a loop"
        )


def require_replayable(module: torch.nn.Module) -> None:
    for name, weight in module.named_parameters():
        if weight.requires_grad and weight.is_complex():
            raise CannotRecord(
                f"{name} is complex, and only real weights can be judged; keep it as real numbers, "
                "and use torch.view_as_complex"
            )
    for part in module.modules():
        is_scripted = isinstance(part, torch.jit.ScriptModule)
        if is_scripted and any(each.requires_grad for each in part.parameters()):
            raise CannotRecord(
                "a TorchScript module has weights that need a gradient, and cannot be replayed; "
                "freeze them, or set PYTORCH_JIT=0 to run its Python code"
            )
