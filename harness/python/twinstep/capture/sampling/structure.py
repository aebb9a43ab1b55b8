"""What each module of a model is to a sample, and whether its steps can be sampled at all."""

import inspect
import random
from collections.abc import Iterable, Sequence

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ...support import models, quantized
from ..layouts.fsdp2 import is_cut_by_rows
from ..optimizers import is_trained, settings_of
from ..options import Options
from .kinds import Kind, kind_of
from .weights import Weights

#: A smaller model is checked whole in seconds.
LARGE_MODEL = 1 << 24  # parameters
#: The twin is given the matrices of no defined layer, up to this many numbers or this share.
_MOST_GIVEN, _GIVEN_SHARE = 1 << 24, 1 / 16
#: Tokens times modules, for which a mirror keeps tensors. Beyond it, modules are drawn.
MOST_MIRRORED = 1 << 15
_ELEMENTWISE = ("sgd", "adam", "adamw")


def wants_sampling(model: Module) -> bool:
    """In 8 bits the noise of all layers would drown the whole gradient, and not each link's."""
    sizes = (quantized.without_values(each).numel() for each in model.parameters())
    formats = quantized.operands_by_path(model).values()
    return sum(map(int, sizes)) >= LARGE_MODEL or any(each.in_8_bits for each in formats)


def _takes_mask(module: Module) -> bool:
    return "attention_mask" in inspect.signature(type(module).forward).parameters


def _blocks_in(module: Module) -> list[Module]:
    """The members of its outermost lists."""
    if isinstance(module, torch.nn.ModuleList):
        return [models.wrapped_by(each) or each for each in module]
    return [each for child in module.children() for each in _blocks_in(child)]


def draw(modules: Iterable[Module], tokens: int, number: int) -> set[Module]:
    """As many as the budget allows for that many tokens, and at least one of each make."""
    makes: dict[frozenset[type], list[Module]] = {}
    for each in modules:
        makes.setdefault(frozenset(map(models.class_of, each.modules())), []).append(each)
    share = MOST_MIRRORED / tokens / max(sum(map(len, makes.values())), 1)
    chance = random.Random(number)
    counts = ((own, min(max(int(share * len(own)), 1), len(own))) for own in makes.values())
    return {each for own, count in counts for each in chance.sample(own, count)}


class Structure:
    """Of a language model of transformers."""

    def __init__(self, model: Module, by_blocks: bool) -> None:
        self.model, self.weights, self.by_blocks = model, Weights(model), by_blocks
        whole = models.without_peft(model)
        decoder = list((whole.get_decoder() if models.reads_images(model) else model).modules())
        self.paths = {each: models.plain_name(path) for path, each in model.named_modules()}
        self.blocks = _blocks_in(model)
        self.decoder = decoder
        vocabulary = whole.config.get_text_config().vocab_size

        def is_given(table: Module) -> bool:
            """A table of positions, whose indices the twin then finds itself."""
            is_first = table in whole.get_input_embeddings().modules()
            is_other = not is_first and table.num_embeddings != vocabulary
            return is_other and (by_blocks or table not in decoder)

        self._kinds = {
            each: kind
            for each in model.modules()
            if (kind := kind_of(each)) and not (kind.name == "embedding" and is_given(each))
        }
        self.kinds = set(self._kinds.values())
        #: Modules whose code counts as their caller's. PEFT's shells hand on the loss.
        self.untapped = {
            each
            for each in model.modules()
            if each is not model and (each is whole or whole in each.children())
        } | {one for each in self._kinds for one in each.modules() if one is not each}

        masked = set(filter(_takes_mask, decoder))
        #: The innermost that transformers hands the mask. Any other that mixes tokens is found out
        #: when the twin runs.
        self.mixers = [each for each in decoder if masked.intersection(each.modules()) == {each}]
        #: The parts of a mixer's own code, whose tensors may have any shape, each with that mixer.
        self.inner = {
            one: mixer
            for mixer in self.mixers
            for each in mixer.children()
            if not any(map(self.kind, each.modules()))
            for one in each.modules()
        }
        others = [each for each in model.modules() if each not in self._kinds]
        #: The norms whose parameters are vectors.
        self.gains = {
            each
            for each in others
            if "Norm" in type(each).__name__
            and not any(each.children())
            and {one.dim() for one in self.weights.of(each).values()} == {1}
        }
        #: The parameters whose gradient only the twin can find, such as a router's, by the module
        #: that is judged for them.
        self.hosts: dict[Module, list[torch.Tensor]] = {}
        for each in (one for one in others if one not in self.gains and self.weights.of(one)):
            own = self.weights.of(each).values()
            self.hosts.setdefault(self.inner.get(each, each), []).extend(own)
        matrices = {
            one for each in self._kinds for one in self.weights.of(each).values() if one.dim() > 1
        }
        #: What the twin gets a copy of.
        self.given = [each for each in self.weights.names if each not in matrices]

    def kind(self, module: Module) -> Kind | None:
        return kind_of(module) if isinstance(module, torch.nn.Dropout) else self._kinds.get(module)

    def obstacle(self) -> str:
        weights = self.weights
        for each, name in weights.names.items():
            is_plain = type(each) is torch.nn.Parameter and each.is_floating_point()
            is_known = is_cut_by_rows(each) if each in weights.sharded else quantized.is_4_bit(each)
            if not (is_plain or is_known):
                return f"{name} is sharded or quantized, and not by FSDP2's rows or in 4 bits"
        total = sum(weights.outline(each).numel() for each in weights.names)
        given = [each for each in self.given if each.dim() > 1]
        if sum(each.numel() for each in given) > max(_MOST_GIVEN, _GIVEN_SHARE * total):
            name = weights.names[max(given, key=torch.numel)]
            return f"{name} is large, and of no layer that Twinstep defines"
        return ""


def why_whole(model: Module, options: Options) -> str:
    """Empty if it is worth looking at its Structure."""
    if options.loss or options.logits or options.reference is not None:
        return "your own formula or model is the oracle"
    if not (models.is_causal_language_model(model) or models.reads_images(model)):
        return "the model is no causal language model of transformers"
    return ""


def why_not_elementwise(weights: Weights, optimizers: Sequence[Optimizer]) -> str:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for each in filter(is_trained, group["params"]):
                if each not in weights.names:
                    return "an optimizer steps tensors that are not the model's"
                settings = settings_of(optimizer, group, each)
                if settings["name"] not in _ELEMENTWISE or settings.get("guessed"):
                    return f"{type(optimizer).__name__} is not known to step each element alone"
    return "" if optimizers else "the script has no optimizer"
