"""Runs a user's module on other tensors, and leaves it as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch

from .held_state import HeldState
from .models import frozen_state
from .quantized import is_4_bit


@contextmanager
def borrowed(
    model: torch.nn.Module,
    convert: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    weights: Mapping[str, torch.Tensor] | None = None,
) -> Iterator[dict[str, torch.Tensor]]:
    """Gives the model stand-ins for its parameters, and yields them by name.

    They are made by `convert`, from `weights` if those are given. Nothing is compiled meanwhile,
    and afterwards the modules' attributes, hooks, buffers and the random state are as before.
    """
    stand_ins: dict[int, torch.Tensor] = {}
    named, may_be_written = {}, set(frozen_state(model).values())
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=_gpus_of(model)))
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name, own in model.named_parameters(remove_duplicate=False):
            source = own if weights is None else weights[name]
            if is_4_bit(source):  # which is frozen, and more than its tensor
                stand_ins[id(source)] = source
            elif id(source) not in stand_ins:
                values = source.detach().clone() if own in may_be_written else source.detach()
                stand_ins[id(source)] = torch.nn.Parameter(convert(values), source.requires_grad)
            named[name] = stand_ins[id(source)]
        held = HeldState()
        stack.callback(held.restore)
        for path, module in model.named_modules():
            held.keep(module)
            attributes = vars(module)
            prefix = f"{path}." if path else ""
            attributes["_parameters"] = {
                key: None if each is None else named[prefix + key]
                for key, each in module._parameters.items()
            }
            attributes["_buffers"] = {
                key: None if each is None else each.clone() for key, each in module._buffers.items()
            }
        yield named


def _gpus_of(model: torch.nn.Module) -> list[torch.device]:
    return list({each.device for each in model.parameters() if each.is_cuda})
