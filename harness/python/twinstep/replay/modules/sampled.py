"""Measures the modules of a sampled step against the library's, on the tokens that were kept."""

from collections.abc import Iterator, Sequence

import torch

from ...capture.modules.taps import Taps
from ...capture.options import CannotSample, NotByToken
from ...capture.passes import Pass
from ...capture.sampling.keeper import SampledKeeper
from ...capture.sampling.sampler import Sample
from ...support import models
from ...support.formats import uses_tf32
from ...trace.measures import Measure
from ..model import Replay
from ..pristine import Hollow, PristineError, pristine_modules
from .comparison import in_backward_order, is_far_off


def measure_sample(sample: Sample) -> list[Measure]:
    """With those that the sampler has made, in the order in which the subject ran them."""
    model, keepers = sample.structure.model, [keeper for _, keeper in sample.passes]
    passes = [one for each in sample.passes for one in _replays_of(*each)]
    # The twin's processor has no TF32, whose digits are those of fp16.
    in_tf32 = sample.working == torch.float32 and uses_tf32(model)
    try:
        working = torch.float16 if in_tf32 else sample.working
        measures = pristine_modules(model, passes, working, _hollow_for(sample))
    except PristineError as error:
        raise NotByToken(f"the library's code cannot stand for its modules ({error})") from error

    judged = {each.module for each in measures}
    for keeper in keepers:
        mirrored = (one for each in keeper.mirrors for one in each.taps.root.children if one.judged)
        for call in (keeper.taps.root, *mirrored):
            if call.path not in judged:
                raise CannotSample(
                    f"{call.path or 'the model'} is called in another way than its twin"
                )
    of_the_root = (each for each in measures if not each.module)
    if any(each.fused for each in keepers) and any(each.tokens is not None for each in of_the_root):
        raise CannotSample("the library changes the logits that a fused head stands for")
    measures += sample.measures
    _require_one_culprit(model, measures)
    # A module's own code comes after all within it, forward too.
    order = {each.path: number for number, each in enumerate(keepers[0].taps.root.walk_up())}
    forward = [each for each in measures if each.direction == "forward"]
    forward.sort(key=lambda each: order.get(each.module or "", len(order)))
    return forward + in_backward_order(measures + sample.compiled, keepers[0].taps)


def _hollow_for(sample: Sample) -> Hollow:
    structure, given = sample.structure, sample.passes[0][1].given
    weights = {
        each: given[each].cpu() if each in given else structure.weights.outline(each)
        for each in structure.weights.names
    }
    called = [seen for _, each in sample.passes for seen in each.seen.values()]
    return Hollow(
        {structure.paths[each.module]: each.kind for each in called if each.kind},
        {name: weights[each] for name, each in structure.weights.named.items()},
    )


def _replays_of(current: Pass, keeper: SampledKeeper) -> Iterator[tuple[Replay, Taps]]:
    autocast = current.autocast or keeper.taps.autocast
    buffers = {models.plain_name(key): each.cpu() for key, each in current.buffers.items()}
    for kwargs, taps in keeper.twin_runs():
        yield Replay(kwargs=kwargs, buffers=buffers, modes=current.modes, autocast=autocast), taps


def _require_one_culprit(model: torch.nn.Module, measures: Sequence[Measure]) -> None:
    """One kernel makes modules of one class wrong, and all in one way. Others may only share their
    work differently, which it takes a run of the whole twin to tell."""
    modules = {models.plain_name(path): each for path, each in model.named_modules()}
    for direction in ("forward", "backward"):
        far = [each for each in measures if each.direction == direction and is_far_off(each)]
        classes = {models.class_of(modules[each.module or ""]) for each in far}
        scales: dict[str | None, float] = {}
        for each in far:
            scales[each.module] = max(scales.get(each.module, 0), each.scale_error, key=abs)
        largest = max(map(abs, scales.values()), default=0)
        signs = {each > 0 for each in scales.values() if abs(each) > max(largest / 4, 0.1)}
        if len(classes) > 1 or len(signs) > 1:
            raise CannotSample(
                "several modules differ from the library's, and may share their work"
            )
