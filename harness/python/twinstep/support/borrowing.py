"""Runs a user's module on other tensors, and leaves it as it was."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .models import frozen_state
from .quantized import is_4_bit

_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)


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
        containers: list[tuple[Any, Any]] = []  # each with a copy, unless it is empty
        stack.callback(_restore, containers)
        for path, module in model.named_modules():
            attributes = vars(module)
            # Flags and containers go back together. A model that installs a hook once and notes
            # that in a flag would otherwise gain one with each run, and compute something else.
            own = (each for each in (attributes, *attributes.values()) if type(each) in _CONTAINERS)
            containers += [(each, each.copy() if each else ()) for each in own]
            prefix = f"{path}." if path else ""
            attributes["_parameters"] = {
                key: None if each is None else named[prefix + key]
                for key, each in module._parameters.items()
            }
            attributes["_buffers"] = {
                key: None if each is None else each.clone() for key, each in module._buffers.items()
            }
        yield named


def _restore(containers: list[tuple[Any, Any]]) -> None:
    for container, earlier in reversed(containers):
        container.clear()
        if earlier:
            (container.extend if isinstance(container, list | deque) else container.update)(earlier)


def _gpus_of(model: torch.nn.Module) -> list[torch.device]:
    return list({each.device for each in model.parameters() if each.is_cuda})
