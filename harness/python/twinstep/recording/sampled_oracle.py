"""The evidence on a sampled step's gradient: the sum that it should be, and its modules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch

from ..capture.modules.listener import Heard
from ..capture.options import CannotSample, Options
from ..capture.sampling.elements import Elements
from ..capture.shares import Share
from ..capture.step import Step
from ..replay.loss import Objective
from ..replay.modules.differences import Findings
from ..replay.modules.evidence import findings_of
from ..replay.modules.loss_kernels import loss_kernels
from ..replay.modules.sampled import measure_sample
from ..support.formats import roundoff
from ..support.ranks import alone, from_every_rank, own_rank, world_size
from ..trace.measures import Measure
from .step_oracle import obstacle_to_replay

# On a CPU, PyTorch adds the targets' losses 16 at a time in their own format. Near-equal ones all
# round the same way, by up to (1 + ... + 16) / 16 roundoffs of their sum.
_NARROW_SUM = 8.5

Trained = Mapping[str, torch.Tensor]


class RankSample(NamedTuple):
    """What each rank tells of its own."""

    measures: list[Measure]
    rows: int
    mixed_tokens: int
    is_due: bool  # the step reached the chosen micro-batch, and had a gradient there


def sum_evidence(
    step: Step,
    shares: Sequence[Share],
    samples: Sequence[RankSample],
    objective: Objective,
    trained: Trained,
    options: Options,
) -> tuple[dict[str, object], dict[str, dict[str, torch.Tensor]]]:
    """Fields of the step's `observed`, and its sketches."""
    assert isinstance(step.copies, Elements) and step.sample is not None
    if obstacle := step.obstacle or objective.undecided or obstacle_to_replay(shares, objective):
        raise CannotSample(obstacle)
    if objective.reweighs:
        raise CannotSample("the targets of one micro-batch do not weigh what they should")
    if step.loss_scale == 1 and any(e.product_dtype == torch.float16 for e, _ in objective.factors):
        raise CannotSample("without a loss scale, any element may underflow in fp16")

    sketches: dict[str, dict[str, torch.Tensor]] = {"sketch": {}, "raw_sketch": {}, "sum": {}}
    tensors, norms = {}, torch.zeros(2, 2, dtype=torch.float64)
    for name, each in trained.items():
        gradient = step.gradient_of(each)
        found, raw = (
            step.copies.digest(each, one.cpu()) for one in (gradient, step.raw.get(each, gradient))
        )
        sketches["sketch"][name], sketches["raw_sketch"][name] = found.sketch, raw.sketch
        norms += torch.stack([found.norms, raw.norms]).square()
        sketches["sum"][name], noise = _sum_of(name, each, step, objective, len(shares))
        sketches["sum"][name] = sketches["sum"][name].expand_as(found.sketch).contiguous()
        tensors[name] = {"elements": each.numel(), "noise": noise}

    _require_whole_norm(step, float(norms[0, 0].sqrt()))
    uses = [use for backward, _ in objective.factors for use in backward.uses]
    sample = {
        "tensors": tensors,
        "norms": [{"exact": exact, "in_fp32": narrow} for exact, narrow in norms.sqrt().tolist()],
        "tokens": sum(use.named["input_ids"].numel() for use in uses),  # type: ignore[attr-defined]
        "rows": sum(each.rows for each in samples),
        "document": sum(each.mixed_tokens for each in samples),
        "loss": objective.loss,
    }
    value = sum(factor * backward.value for backward, factor in objective.factors if factor)
    narrow = [each.product_dtype for each, _ in objective.factors if each.narrow_softmax]
    observed: dict[str, object] = {
        "model": "pristine",
        "sample": sample,
        "loss": None if objective.loss is None else value,
        "loss_rounding": _NARROW_SUM * abs(value) * max(map(roundoff, narrow), default=0),
        "terms": objective.terms,
        "declared": options.weighting is not None,
        "averaged": shares[0].reduced,
    }
    return observed | ({"objective": "own"} if objective.as_written else {}), sketches


def _require_whole_norm(step: Step, norm: float) -> None:
    """A sample has only the Euclidean norm of all tensors, which is what accelerate clips by."""
    with_gradient = {each for each, found in step.updates.items() if found.applied is not None}
    for each in (one for one in step.clippings if one.get("given_norm")):
        if with_gradient - set(each["parameters"]) or not math.isclose(
            each["norm"], norm, rel_tol=0.1
        ):
            raise CannotSample("its clipping is handed another norm than the whole gradient's")


def _sum_of(
    name: str, parameter: torch.Tensor, step: Step, objective: Objective, ranks: int
) -> tuple[torch.Tensor, float]:
    """The sketch of what the backward passes gave it, each at its right weight; and the noise of
    adding that up. One rounding of a tensor errs by under half a roundoff of its norm."""
    assert isinstance(step.copies, Elements)
    total, rounded, largest = torch.zeros((), dtype=torch.float64), [], 0.0
    if parameter in step.carried:
        total = step.copies.digest(parameter, step.carried[parameter].cpu()).sketch
    for backward, factor in objective.factors:
        if (arrival := backward.arrivals.get(name)) is not None and factor:
            total = total + factor * arrival[:-1]
            held = abs(factor) * backward.held.get(name, 0)
            rounded += [held, abs(factor) * float(arrival[-1]) * (ranks > 1)]
            largest = max(largest, ranks * held)
    # The mean over the ranks rounds the whole again, and so does each change after backward.
    rounded += [largest] * (ranks - 1 + step.edits)
    dtypes = {parameter.dtype, step.reduce_format or parameter.dtype}
    underflow = 2**-25 * math.sqrt(parameter.numel() * len(rounded)) / step.loss_scale
    noise = max(map(roundoff, dtypes)) / 2 * math.hypot(*rounded)
    return total, noise + underflow * (torch.float16 in dtypes)


def samples_of_all_ranks(step: Step) -> list[RankSample]:
    """Every rank calls this together, and has a twin of its own."""
    assert step.sample is not None and step.heard is not None
    sample = step.sample
    own: RankSample | CannotSample
    keepers = [keeper for _, keeper in sample.passes]
    has_gradient = any(one.any() for each in step.backwards for one in each.arrivals.values())
    try:
        measures = measure_sample(sample) if keepers else []
        of_passes = Heard(measures=step.heard.measures, paths=step.heard.paths)
        measures += findings_of(of_passes, None, sample.working, by_base=False).measures
        own = RankSample(
            [replace(each, rank=own_rank() if world_size() > 1 else None) for each in measures],
            sum(len(each.rows.index) for each in keepers),
            sum(each.mixed_tokens for each in keepers),
            has_gradient and not sample.offset,
        )
    except CannotSample as error:
        own = error
    every = from_every_rank(own)
    for each in every:
        if isinstance(each, CannotSample):
            raise each
        if each.is_due and not each.measures:
            raise CannotSample("a backward pass has passes that were not tapped")
    return cast(list[RankSample], every)


def sampled_findings(
    step: Step, samples: Sequence[RankSample], objective: Objective, working: torch.dtype
) -> Findings:
    assert step.heard is not None
    calls = step.heard.functions
    with alone():
        functions = calls if objective.as_written else loss_kernels(calls)
        heard = replace(step.heard, measures=[], functions=functions)
        findings = findings_of(heard, None, working, by_base=False)
    if findings.undecided and objective.as_written:  # else the formula and the modules decide
        raise CannotSample(findings.undecided)
    measures = [one for each in samples for one in each.measures]
    return replace(findings, measures=[*_of_the_loss(objective), *measures, *findings.measures])


def _of_the_loss(objective: Objective) -> list[Measure]:
    measures = []
    for use in (each for backward, _ in objective.factors for each in backward.uses):
        if use.known is None or not use.known.chosen.any() or use.head == "fused":
            continue
        if use.known.misfit is None:
            raise CannotSample("the model's own loss is not that of its labels and its logits")
        measures.append(replace(use.known.misfit, roundoff=roundoff(use.autocast or torch.float32)))
    for had, right, unit in objective.balances:
        measure = Measure(None, "backward", "gradient of the balancing loss", roundoff=4 * unit)
        measure.set_distances(torch.tensor(had), torch.tensor(right), (), None)
        measures.append(measure)
    return measures
