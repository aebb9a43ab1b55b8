"""Decides which calls of a sampled pass the twin repeats, and on which tokens."""

import inspect
from collections.abc import Collection, Mapping

import torch
from torch.nn import Module

from ...support import models
from ...trace.measures import Tokens
from ..modules.taps import Call, Taps
from .mirrors import Mirror
from .selection import Selection
from .structure import Structure, draw

Named = Mapping[str, object]

# The twin computes no loss. The last two are TRL's.
_FOR_THE_LOSS = {"labels", "shift_labels", "num_items_in_batch", "return_dict", "skip_logits"}
_FOR_THE_LOSS |= {"fused_lm_head", "router_aux_loss_coef"}


def has_balancing(model: Module, named: Named) -> bool:
    """Whether the pass gives its routers' logits to a loss."""
    config = models.without_peft(model).config.get_text_config()
    asked = named.get("output_router_logits")
    return bool(getattr(config, "output_router_logits", False) if asked is None else asked)


def _settings(model: Module, routers: bool, logits: bool) -> dict[str, object]:
    """Whether the twin is to give the logits of its `routers`, and of its head."""
    whole = models.without_peft(model)
    kwargs: dict[str, object] = {}
    if hasattr(whole.config.get_text_config(), "output_router_logits"):
        kwargs["output_router_logits"] = routers
    if not logits and "logits_to_keep" in inspect.signature(type(whole).forward).parameters:
        kwargs["logits_to_keep"] = 1
    return kwargs


def call_on(model: Module, tokens: Selection, routers: bool, logits: bool) -> dict[str, object]:
    """The twin's arguments for those tokens alone."""
    kwargs = {"input_ids": tokens.ids, "use_cache": False} | _settings(model, routers, logits)
    if "position_ids" in inspect.signature(type(models.without_peft(model)).forward).parameters:
        kwargs["position_ids"] = tokens.positions
    return kwargs


def _call_as_it_was(model: Module, named: Named, routers: bool) -> dict[str, object]:
    kwargs = {key: each for key, each in named.items() if key not in _FOR_THE_LOSS}
    return dict(models.copied(kwargs, torch.Tensor.cpu)) | _settings(model, routers, logits=False)


def _blocks_without(structure: Structure, chosen: Collection[Module]) -> set[Module]:
    return {each for each in structure.blocks if not any(one in chosen for one in each.modules())}


def _names_of(structure: Structure, hosts: Collection[Module]) -> set[str]:
    own = (each for host in hosts for each in structure.hosts.get(host, ()))
    return {structure.weights.names[each] for each in own if each.requires_grad}


def of_mixers(structure: Structure, document: Selection, number: int) -> Mirror:
    """The modules that mix tokens, on one document alone."""
    chosen = draw(structure.mixers, len(document.index), number)
    taps = Taps(Call("", judged=False), document.tokens)
    kwargs = call_on(structure.model, document, routers=False, logits=False)
    skipped = _blocks_without(structure, chosen)
    return Mirror(taps, kwargs, chosen, structure.inner, skipped, document.cut)


def of_hosts(structure: Structure, named: Named, number: int) -> Mirror | None:
    """The modules that train parameters of no defined layer, on all tokens."""
    tokens = Tokens.of(named)
    assert tokens is not None
    called = {*structure.decoder, structure.model.get_output_embeddings()}  # and no vision tower
    hosts = [each for each in structure.hosts if each in called and _names_of(structure, [each])]
    if not (chosen := draw(hosts, len(tokens.real), number)):
        return None
    taps = Taps(Call("", judged=False), tokens, _names_of(structure, chosen))
    kwargs = _call_as_it_was(structure.model, named, routers=False)
    return Mirror(taps, kwargs, chosen, structure.inner, _blocks_without(structure, chosen))


def of_blocks(structure: Structure, named: Named, number: int) -> Mirror:
    """Some blocks of a pass that is not by token, and the code around all, on all tokens."""
    model, tokens = structure.model, Tokens.of(named)
    assert tokens is not None
    routers = has_balancing(model, named)  # which the twin collects from within every block
    blocks = set(structure.blocks)
    skipped = set() if routers else blocks - draw(structure.blocks, len(tokens.real), number)
    left_out = [*skipped, model.get_output_embeddings()]
    judged = set(model.modules()).difference(*(each.modules() for each in left_out))
    judged = {each for each in judged if structure.kind(each) is None}
    given = {each for host in structure.hosts for each in _names_of(structure, [host])}
    taps = Taps(Call("", judged=False), tokens, given)
    return Mirror(taps, _call_as_it_was(model, named, routers), judged, (), skipped)


def of_balancing(structure: Structure, named: Named) -> Mirror:
    """The model's own code from the routers' logits to their loss, on all tokens."""
    whole = models.without_peft(structure.model)
    head = whole.get_output_embeddings()
    text = {key: named.get(key) for key in ("input_ids", "attention_mask")}
    return Mirror(
        Taps(Call(""), None),
        _call_as_it_was(structure.model, text, routers=True),
        judged=(),
        inner={head},
        skipped=set(whole.children()) - {head},
        keeps=lambda key: key.startswith(("out.router_logits", "out.aux_loss")),
    )
