"""Says how a step's gradient is to be judged, or why it cannot be, and has the oracle run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from ..capture.evidence import Backward
from ..capture.options import Options
from ..capture.shares import Share
from ..capture.step import Step, fingerprint
from ..replay.architectures import Architecture, architecture_of
from ..replay.choice import Oracles
from ..replay.loss import Objective
from ..replay.model import Plan
from ..replay.modules.differences import Findings
from ..replay.modules.evidence import findings_of
from ..support.ranks import alone
from ..trace.writer import PlainRun


class StepOracle:
    def __init__(
        self, model: Any, trained: Mapping[str, Any], options: Options, first: Objective
    ) -> None:
        """`first` is the first step's objective, which the trace's header has."""
        self.refusal = ""  # why labelled batches could not be judged
        self._model, self._trained, self._options, self._first = model, trained, options, first
        self._oracles = Oracles(model, options)
        own_way = options.logits or options.loss or options.reference is not None
        self.architecture = (
            architecture_of(model) if first.pieces and not own_way else Architecture()
        )
        self._first_frozen = self._frozen_fingerprint()

    def evidence(
        self,
        step: Step,
        shares: Sequence[Share],
        objective: Objective,
        working: Any,
        gradient: Mapping[str, Any],
    ) -> tuple[dict[str, Any], Sequence[PlainRun]]:
        """Fields of the step's `observed`, and plain runs unless the reference will do."""
        backwards = [backward for each in shares for backward in each.backwards]
        observed: dict[str, Any] = {"notices": []}
        if objective.unknown:
            observed |= {"undecided": self._advice(objective, backwards), "objective": "none"}
        elif self._options.loss is not None:
            observed["objective"] = "base"
        if obstacle := step.obstacle or _obstacle(shares, objective):
            return observed | {"undecided": obstacle}, ()
        unexplained = self._unexplained(step, backwards, objective)
        if len(unexplained) == len(self._trained) or (objective.unknown and not shares[0].reduced):
            reason = "the optimizer steps copies of the model's tensors; let it step those instead"
            return {"undecided": reason} | observed, ()
        observed |= {"unexplained": unexplained, "loss": objective.loss}

        narrow_loss = any(each.narrow_softmax for each in backwards)
        plan = Plan((), list(self._trained), working, step.loss_scale, narrow_loss=narrow_loss)
        # Where each module is judged too, no fault can hide in a wider allowance than is stated.
        if step.heard.passes and objective.loss is not None:
            plan = replace(
                plan, found=PlainRun(torch.tensor([objective.loss], dtype=torch.float64), gradient)
            )
        with weights_as_before(step), alone() if step.on_twin else ExitStack():
            plans = self._oracles.plans(
                objective, plan, len(shares) * max(shares[0].micro_batches, 1)
            )
            anchored = plans[0].replays[0].logits is not None
            # The reference takes its loss in fp32, from its own logits.
            usual = not anchored and not narrow_loss and self._is_as_the_header_says(objective)
            observed["reference_may_judge"] = usual
            if usual and not self.architecture.needs_plain_runs(
                max(len(each.ids) for each in objective.pieces) + 1
            ):
                return observed, ()
            answer = self._oracles.answer(objective, plans, step.on_twin)
        observed |= {"model": answer.oracle, "notices": answer.notices}
        if anchored:
            answer.notices.append(
                "the rounding of the logits would drown the gradient, so that is judged from the "
                "trainer's own logits"
            )
        if not answer.runs and not (usual and self.architecture.config):
            what = "a base" if step.on_twin else "a plain model as the reference"
            observed["undecided"] = f"{answer.failure}; give {what}"
            self.refusal = observed["undecided"] if objective.declared else self.refusal
        return observed, answer.runs

    def findings(self, step: Step, working: Any) -> Findings:
        """On the modules."""
        with weights_as_before(step), alone():
            return findings_of(
                step.heard,
                self._oracles.module_oracle(working),
                working,
                self._options.reference is not None,
            )

    def _frozen_fingerprint(self) -> list[float]:
        return fingerprint(
            each for name, each in self._model.named_parameters() if name not in self._trained
        )

    def _is_as_the_header_says(self, objective: Objective) -> bool:
        return (
            objective.name == "cross-entropy"
            and bool(objective.pieces)
            and (objective.form, objective.weighting) == (self._first.form, self._first.weighting)
            and self._frozen_fingerprint() == self._first_frozen
        )

    def _unexplained(
        self, step: Step, backwards: Sequence[Backward], objective: Objective
    ) -> list[str]:
        """The tensors that may rightly have a gradient which no oracle would give them."""
        called = (
            {""} if objective.pieces else {use.module for each in backwards for use in each.uses}
        )
        reached = {each for path in called for each in self._model.get_submodule(path).parameters()}
        leaked = {name for each in backwards for name in each.leaked} if objective.calls else set()
        return [
            name
            for name, each in self._trained.items()
            if name in leaked
            or each in step.carried
            or each not in step.updates
            or (each not in reached and step.updates[each].applied is not None)
        ]

    def _advice(self, objective: Objective, backwards: Sequence[Backward]) -> str:
        unattended = self._options.unattended
        by_base = ", or give a plain script with --base" if unattended else ""
        if any(each.leaked for each in backwards):
            return (
                "the loss depends on weights other than through a model's outputs, as a penalty on "
                "them does; leave that term out to decide the rest"
            )
        signed = any((fit.weights < 0).any() for each in backwards for fit in each.fits)
        if signed or "no count explains" in objective.unknown:
            return (
                "the loss weighs its targets by numbers from outside the model, as a policy "
                "gradient does, so only the backward pass could be checked; if that is enough, "
                f"require `update` alone{by_base}"
            )
        if all(use.likely_targets is not None for each in backwards for use in each.uses):
            way = "give its formula with " + (
                "--loss FILE.py:FUNCTION" if unattended else "`loss=`"
            )
        else:
            way = "record the loop from Python with `loss=` and `add_targets` (docs/recorder.md)"
        if objective.unknown.startswith("is a sum") or " times " in objective.unknown:
            way = (
                "say --weighting token if it should be the mean, or else divide it so for the check"
            )
        return f"the loss {objective.unknown}; to decide it, {way}{by_base}"


def _obstacle(shares: Sequence[Share], objective: Objective) -> str:
    uses = [use for each in shares for backward in each.backwards for use in backward.uses]
    prints = [one for each in shares for one in each.fingerprints]
    if not objective.calls and not objective.pieces:
        if objective.unknown and uses:
            return f"the loss {objective.unknown}; the recorder takes them (docs/recorder.md)"
        if not any(each.backwards for each in shares):
            return "no call of backward() made it; use that, and not autograd.grad, for the check"
        return (
            "no call of the model was seen on the way to the loss; a compiled function or a "
            "reentrant checkpoint around the model hides it, so leave those out for the check"
        )
    if any(use.drew_random_numbers for use in uses):
        return (
            "the model draws random numbers, so no other run can repeat it; turn that off to decide"
        )
    if any(one != each.fingerprints[0] for each in shares for one in each.fingerprints):
        return "the weights change between the step's backward passes, as under SAM"
    if any(each != prints[0] for each in prints):
        return "the ranks hold different weights, which under data parallelism is a bug"
    return ""


@contextmanager
def weights_as_before(step: Step) -> Iterator[None]:
    now = {each: each.data for each in step.updates}
    try:
        for each, found in step.updates.items():
            each.data = found.weights.to(step.compute_format or found.weights.dtype)
        yield
    finally:
        for each, data in now.items():
            each.data = data
