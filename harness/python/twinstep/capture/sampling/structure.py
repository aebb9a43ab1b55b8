"""Whether a run's steps can be sampled, and which modules of its model mix tokens."""

import inspect
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from ...support import models
from ..optimizers import is_trained, settings_of
from ..options import Options
from .layers import kind_of

#: A smaller model is checked whole in seconds.
LARGE_MODEL = 1 << 24  # parameters
_ELEMENTWISE = ("sgd", "adam", "adamw")


def is_large(model: torch.nn.Module) -> bool:
    return sum(int(each.numel()) for each in model.parameters()) >= LARGE_MODEL


def mixers_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The innermost modules that transformers hands the mask. Any other that mixes tokens is found
    out when the twin runs."""

    def takes_mask(module: torch.nn.Module) -> bool:
        return "attention_mask" in inspect.signature(type(module).forward).parameters

    masked = set(filter(takes_mask, model.modules()))
    return [each for each in model.modules() if masked.intersection(each.modules()) == {each}]


def why_whole(model: torch.nn.Module, optimizers: Sequence[Optimizer], options: Options) -> str:
    """Empty if nothing that shows before the first pass stands in the way of sampling."""
    if options.loss or options.logits or options.reference is not None:
        return "your own formula or model is the oracle"
    if not models.is_causal_language_model(model):
        return "the model is no causal language model of transformers"
    for path, module in model.named_modules():
        for name, each in module.named_parameters(path, recurse=False):
            if type(each) is not torch.nn.Parameter or not each.is_floating_point():
                return f"{name} is sharded or quantized"
            if each.dim() > 1 and kind_of(module) is None:
                return f"{name} is of no linear layer and no embedding"
    return why_not_elementwise(model, optimizers)


def why_not_elementwise(model: torch.nn.Module, optimizers: Sequence[Optimizer]) -> str:
    own = set(model.parameters())
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for each in filter(is_trained, group["params"]):
                if each not in own:
                    return "an optimizer steps tensors that are not the model's"
                settings = settings_of(optimizer, group, each)
                if settings["name"] not in _ELEMENTWISE or settings.get("guessed"):
                    return f"{type(optimizer).__name__} is not known to step each element alone"
    return "" if optimizers else "the script has no optimizer"
