"""Measures the modules of a sampled step against the library's, on the tokens that were kept."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ...capture.modules.taps import Taps
from ...capture.options import CannotSample
from ...capture.passes import Pass
from ...capture.sampling.keeper import SampledKeeper
from ...capture.sampling.sampler import Sample
from ...support import models
from ...trace.measures import Measure
from ..model import Replay
from ..pristine import Hollow, PristineError, pristine_modules
from .comparison import in_backward_order, is_far_off


def measure_sample(model: torch.nn.Module, sample: Sample, working: torch.dtype) -> list[Measure]:
    """With those that the sampler has made, in the order in which the subject ran them."""
    keepers = [keeper for _, keeper in sample.passes]
    kinds = {
        call.path: seen.kind for each in keepers for call, seen in each.seen.items() if seen.kind
    }
    passes = [one for each in sample.passes for one in _replays_of(*each)]
    try:
        measures = pristine_modules(model, passes, working, Hollow(kinds, sample.vectors))
    except PristineError as error:
        raise CannotSample(f"the library's code cannot stand for its modules ({error})") from error

    judged = {each.module for each in measures}
    for keeper in keepers:
        for call in (keeper.taps.root, *keeper.mixing.root.children):
            if call.path not in judged:
                raise CannotSample(
                    f"{call.path or 'the model'} is called in another way than its twin"
                )
    of_the_root = (each.error for each in measures if not each.module)
    if any(each.fused for each in keepers) and any(of_the_root):
        raise CannotSample("the library changes the logits that a fused head stands for")
    measures += sample.measures
    _require_one_culprit(model, measures)
    # A module's own code comes after all within it, forward too.
    order = {each.path: number for number, each in enumerate(keepers[0].taps.root.walk_up())}
    forward = [each for each in measures if each.direction == "forward"]
    forward.sort(key=lambda each: order.get(each.module or "", len(order)))
    return forward + in_backward_order(measures, keepers[0].taps)


def _replays_of(current: Pass, keeper: SampledKeeper) -> Iterator[tuple[Replay, Taps]]:
    takes = inspect.signature(type(models.without_peft(current.module)).forward).parameters
    for selection, taps in ((keeper.rows, keeper.taps), (keeper.document, keeper.mixing)):
        kwargs: dict[str, object] = {"input_ids": selection.ids, "use_cache": False}
        if "position_ids" in takes:
            kwargs["position_ids"] = selection.positions
        if "logits_to_keep" in takes and taps is keeper.mixing:
            kwargs["logits_to_keep"] = 1
        autocast = current.autocast or keeper.taps.autocast
        buffers = {key: each.cpu() for key, each in current.buffers.items()}
        replay = Replay(kwargs=kwargs, buffers=buffers, modes=current.modes, autocast=autocast)
        yield replay, replace(taps, cut=None, parameters=set())


def _require_one_culprit(model: torch.nn.Module, measures: Sequence[Measure]) -> None:
    """One kernel makes modules of one class wrong, and all in one way. Others may only share their
    work differently, which it takes a run of the whole twin to tell."""
    for direction in ("forward", "backward"):
        far = [each for each in measures if each.direction == direction and is_far_off(each)]
        classes = {type(model.get_submodule(each.module or "")) for each in far}
        scales: dict[str | None, float] = {}
        for each in far:
            scales[each.module] = max(scales.get(each.module, 0), each.scale_error, key=abs)
        largest = max(map(abs, scales.values()), default=0)
        signs = {each > 0 for each in scales.values() if abs(each) > max(largest / 4, 0.1)}
        if len(classes) > 1 or len(signs) > 1:
            raise CannotSample(
                "several modules differ from the library's, and may share their work"
            )
