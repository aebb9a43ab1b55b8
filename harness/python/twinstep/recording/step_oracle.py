"""Says how a step's gradient is to be judged, or why it cannot be, and has the oracle run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..capture.copies import Copies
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
        self,
        model: torch.nn.Module,
        trained: Mapping[str, torch.Tensor],
        options: Options,
        first: Objective,
    ) -> None:
        """`first` is the first step's objective, which the trace's header has."""
        self.refusal = ""  # why labelled batches could not be judged
        self.further_run: Callable[[int], PlainRun] | None = None  # of the last step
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
        working: torch.dtype,
    ) -> tuple[dict[str, Any], Sequence[PlainRun]]:
        """Fields of the step's `observed`, and plain runs unless the reference will do."""
        backwards = [backward for each in shares for backward in each.backwards]
        observed: dict[str, Any] = {"notices": []}
        if objective.as_written or self._options.loss is not None:
            observed["objective"] = "own" if objective.as_written else "base"
        if (
            obstacle := step.obstacle
            or objective.undecided
            or obstacle_to_replay(shares, objective)
        ):
            return observed | {"undecided": obstacle}, ()
        unexplained = self._unexplained(step, backwards, objective)
        if len(unexplained) == len(self._trained):
            return observed | {"undecided": _why_unexplained(backwards)}, ()
        observed |= {
            "unexplained": unexplained,
            "loss": objective.loss,
            "terms": objective.terms,
            "declared": self._options.weighting is not None,
            "averaged": shares[0].reduced,
        }

        narrow_loss = any(each.narrow_softmax for each in backwards)
        carried = {
            name: step.carried[each] for name, each in self._trained.items() if each in step.carried
        }
        given = [each for each in (carried, *objective.direct) if each]
        plan = Plan(
            (), list(self._trained), working, step.loss_scale, narrow_loss=narrow_loss, given=given
        )
        with weights_as_before(step), alone():
            plans = self._oracles.plans(
                objective, plan, len(shares) * max(shares[0].micro_batches, 1)
            )
            anchored = any(each.logits is not None for each in plans[0].replays)
            # The reference takes its loss in fp32, from its own logits.
            usual = not (anchored or narrow_loss or given) and self._is_as_the_header_says(
                objective
            )
            observed["reference_may_judge"] = usual
            if usual and not self.architecture.needs_plain_runs(
                max(len(each.ids) for each in objective.pieces) + 1
            ):
                return observed, ()
            answer = self._oracles.answer(objective, plans, step.on_twin)
        observed |= {"model": answer.oracle, "notices": answer.notices}
        observed["further_runs"] = answer.further_runs

        def further_run(number: int) -> PlainRun:
            assert answer.replay is not None
            with weights_as_before(step), alone():
                return answer.replay([number])[0]

        self.further_run = further_run if answer.further_runs else None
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

    def findings(self, step: Step, working: torch.dtype) -> Findings:
        """On the modules."""
        assert step.heard is not None
        with weights_as_before(step), alone():
            return findings_of(
                step.heard,
                self._oracles.module_oracle(working),
                working,
                self._options.reference is not None,
            )

    def _frozen_fingerprint(self) -> list[float]:
        return fingerprint(
            (each for name, each in self._model.named_parameters() if name not in self._trained),
            Copies(),
        )

    def _is_as_the_header_says(self, objective: Objective) -> bool:
        return (
            objective.name == "cross-entropy"
            and bool(objective.pieces)
            and not objective.kept_weights
            and not any(each.draws for each in objective.calls)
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
        hidden = (
            {name for each in backwards for name in each.hidden} if not objective.pieces else set()
        )
        direct = {name for each in backwards for name in each.direct}
        return [
            name
            for name, each in self._trained.items()
            if name in hidden
            or (
                each not in reached
                and name not in direct
                and each in step.updates
                and (applied := step.updates[each].applied) is not None
                and applied.any()
            )
        ]


def _why_unexplained(backwards: Sequence[Backward]) -> str:
    if any(each.hidden for each in backwards):
        return (
            "the loss reaches the weights through compiled code, or past the model's outputs; "
            "leave that out for the check, or give a plain script with --base"
        )
    return "the optimizer steps tensors that are neither the model's nor copies of them"


def obstacle_to_replay(shares: Sequence[Share], objective: Objective) -> str:
    backwards = [backward for each in shares for backward in each.backwards]
    prints = [one for each in shares for one in each.fingerprints]
    if not backwards and not objective.pieces:
        return "no call of backward() made it; use that, and not autograd.grad, for the check"
    if not (objective.calls or objective.pieces or any(objective.direct)):
        return (
            "no call of the model was seen on the way to the loss; a compiled function around the "
            "model hides it, so leave that out for the check"
        )
    if any(use.draws.hidden for each in backwards for use in each.uses):
        return (
            "a kernel draws random numbers that no replay can be given; set its rate to 0 to decide"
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
            each.data = found.weights.to(step.compute_format or each.dtype)
        yield
    finally:
        for each, data in now.items():
            each.data = data
