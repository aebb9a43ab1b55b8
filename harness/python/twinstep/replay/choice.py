"""Takes the most independent oracle that can judge a step's gradient, and runs it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from ..capture.options import CannotRecord, Options
from ..support import models, quantized
from ..support.causes import cause_of, is_out_of_memory
from ..support.documents import IGNORED
from ..support.draws import OtherDraws
from ..trace.writer import PlainRun
from .loss import Objective
from .model import PlainRunner, Plan, Replay
from .modules.evidence import Compare
from .pristine import PristineError, pristine_modules, pristine_runs
from .text import REPEATED_WHOLE

# The judge allows 4 times the noise, and decides nothing where that is half of a value.
_DROWNING_SWAY = 1 / 16


@dataclass
class Answer:
    oracle: str = "none"
    runs: Sequence[PlainRun] = ()
    further_runs: int = 0  # of the noise, that were not made
    replay: Callable[[Sequence[int]], list[PlainRun]] | None = None  # which makes them
    failure: str = ""  # why there are none
    notices: list[str] = field(default_factory=list)


class Oracles:
    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        self._model, self._options = model, options
        self._reference = reference = options.reference
        if reference is not None and not isinstance(reference, torch.nn.Module):
            with torch.random.fork_rng(devices=[]):
                self._reference = reference()
        self._names = None if reference is None else _matched_names(self._reference, model)

    def plans(self, objective: Objective, plan: Plan, micro_batches: int) -> list[Plan]:
        """Ways to repeat the step, the plainest first. `plan` has all but the replays."""
        plan = replace(plan, loss_offset=objective.loss_offset)
        plans = [replace(plan, replays=objective.calls)] if objective.calls or plan.given else []
        if objective.pieces:
            replays = _by_document(objective, self._model)
            together = math.ceil(len(replays) / micro_batches)
            plans.insert(0, replace(plan, replays=replays, together=together))
        free = [
            replace(one, replays=[replace(each, logits=None) for each in one.replays])
            for one in plans
        ]
        return plans if self._drowns_in_rounding(plans[-1], free[-1]) else free

    def _drowns_in_rounding(self, anchored: Plan, free: Plan) -> bool:
        """Once a model knows its data, its targets' pulls may cancel to less than their rounding.
        The gradient can then be judged only from the subject's own logits."""
        if not anchored.replays or any(each.logits is None for each in anchored.replays):
            return False
        with suppress(Exception):  # an oracle will meet it too, and say what it is
            return PlainRunner(self._model).sway(free) > _DROWNING_SWAY
        return False

    def answer(self, objective: Objective, plans: Sequence[Plan], on_twin: bool) -> Answer:
        """`on_twin` if the model is a sharded one's copy, which may not compute the same."""
        answer = Answer()
        for oracle, run in self._ways_to_run(objective):
            for each in plans:
                try:
                    if oracle == "own" and on_twin:
                        PlainRunner(self._model).repeat(plans[-1])
                    count = 1 + len(self._runner().noise_ways(each))
                    made = min(count, 2) if self._options.judged_meanwhile else count
                    answer.runs, answer.replay = run(each, range(made)), partial(run, each)
                    answer.further_runs = count - made
                    if not all(
                        g.isfinite().all() for one in answer.runs for g in one.gradient.values()
                    ):
                        raise ArithmeticError("its gradient is not finite")
                except Exception as error:  # the user's code may raise anything
                    if is_out_of_memory(error):
                        raise  # a less independent oracle would hide that, and needs as much
                    answer.failure = _failure_of(oracle, on_twin, error)
                else:
                    is_whole = objective.pieces and each is not plans[0]
                    answer.notices += [REPEATED_WHOLE] * bool(is_whole and objective.is_packed)
                    return replace(
                        answer,
                        oracle=oracle,
                        failure="",
                        notices=answer.notices + self._remarks(oracle),
                    )
            if oracle == "pristine":
                answer.notices.append(answer.failure)
        return replace(answer, runs=())

    def _ways_to_run(
        self, objective: Objective
    ) -> Iterator[tuple[str, Callable[[Plan, Sequence[int]], list[PlainRun]]]]:
        model, options = self._model, self._options
        if self._names is not None:
            yield "base", self._run_reference
            return
        # A loss that the model made itself, and that is not known, is not the library's either.
        own_loss = any(
            each.dim() == 0 or "log_prob" in key
            for call in objective.calls
            for key, each in call.cotangents.items()
        )
        if (
            models.is_from_transformers(model)
            and not (options.logits or options.loss_variables)
            and not (own_loss and not objective.pieces)
        ):
            yield "pristine", partial(pristine_runs, model, options.loss)
        yield "own", lambda plan, runs: [self._runner().run(plan, number) for number in runs]

    def _runner(self) -> PlainRunner:
        """Of the user's plain model, on the subject's weights; or else of the subject's own."""
        if self._names is None:
            return PlainRunner(self._model, None, self._options.logits, self._options.loss)
        own = dict(self._model.named_parameters(remove_duplicate=False))
        weights = {theirs: own[ours] for theirs, ours in self._names.items()}
        return PlainRunner(self._reference, weights, self._options.logits, self._options.loss)

    def module_oracle(self, working: torch.dtype) -> Compare | None:
        """A model's own code would only agree with itself."""
        if self._names is not None:
            return partial(self._runner().measure_modules, working=working)
        if models.is_from_transformers(self._model):
            return partial(pristine_modules, self._model, working=working)
        return None

    def _run_reference(self, plan: Plan, numbers: Sequence[int]) -> list[PlainRun]:
        assert self._names is not None
        own = dict(self._model.named_parameters(remove_duplicate=False))
        weights = {theirs: own[ours] for theirs, ours in self._names.items()}
        theirs_of = {id(each): name for name, each in weights.items()}
        trained = {name: theirs_of[id(own[name])] for name in plan.trained}
        replays = [
            replace(
                each, sizes={}, same_code=False, dropped=[trained[name] for name in each.dropped]
            )
            for each in plan.replays
        ]
        given = [{trained[name]: part for name, part in each.items()} for each in plan.given]
        plan = replace(plan, replays=replays, trained=list(trained.values()), given=given)
        runs = [self._runner().run(plan, number) for number in numbers]
        return [
            PlainRun(
                run.loss_terms, {ours: run.gradient[theirs] for ours, theirs in trained.items()}
            )
            for run in runs
        ]

    def _remarks(self, oracle: str) -> list[str]:
        if oracle != "pristine":
            return []
        libraries = ("transformers.", "torch.", "peft.")
        patched = [
            path
            for path, each in self._model.named_modules()
            if not (models.is_from_transformers(each) or quantized.operands_of(each))
            and ("forward" in vars(each) or not type(each).__module__.startswith(libraries))
        ]
        if not patched:
            return []
        others = f" and {len(patched) - 1} more modules" if len(patched) > 1 else ""
        return [
            f"the code of {patched[0]}{others} is not the library's, and must compute the same; "
            "if it is meant to differ, give a plain model as the reference"
        ]


def _failure_of(oracle: str, on_twin: bool, error: Exception) -> str:
    if isinstance(error, PristineError):
        return f"the library's code cannot stand for this model ({error})"
    what = "the reference module" if oracle == "base" else "the model"
    what += ", without its sharding," * (oracle == "own" and on_twin)
    if isinstance(error, OtherDraws):
        return f"{what} cannot be given the random numbers of the step ({error})"
    return f"{what} could not be run plainly and in fp64 ({cause_of(error)})"


def _matched_names(reference: torch.nn.Module, model: torch.nn.Module) -> dict[str, str]:
    """For each parameter of the reference, the model's of that name, give or take a prefix."""
    own = dict(model.named_parameters(remove_duplicate=False))
    names = {}
    for name, parameter in reference.named_parameters(remove_duplicate=False):
        similar = [each for each in own if each.endswith(f".{name}") or name.endswith(f".{each}")]
        matches = [name] if name in own else similar
        if len(matches) != 1 or own[matches[0]].shape != parameter.shape:
            raise CannotRecord(
                f"the reference has {name}, and the model no tensor of that name and shape"
            )
        names[name] = matches[0]
    matched = {own[each] for each in names.values()}
    if missing := [
        name for name, each in own.items() if each.requires_grad and each not in matched
    ]:
        raise CannotRecord(f"the model trains {missing[0]}, and the reference has no such tensor")
    return names


def _by_document(objective: Objective, model: torch.nn.Module) -> list[Replay]:
    first = (
        objective.calls[0]
        if objective.calls
        else Replay(modes=[each.training for each in model.modules()])
    )
    counted = [each for each in objective.pieces if (each.targets != IGNORED).any()]
    return [
        Replay(
            ids=each.ids[None],
            targets=each.targets[None],
            weights=each.weights[None],
            form=objective.form,
            logits=None if each.logits is None else each.logits[None],
            buffers=first.buffers,
            modes=first.modes,
            autocast=first.autocast,
            draws=each.draws,
            place=each.place,
        )
        for each in counted or objective.pieces[:1]
    ]
