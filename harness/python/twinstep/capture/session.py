"""Follows a training loop from pass to pass, and hands on each finished step."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch.optim import Optimizer

from ..support import models
from ..support.call_sites import variables_named
from ..support.causes import is_out_of_memory
from ..support.operators import hang_mode, take_mode_off
from ..support.patching import wrap
from . import interception
from .accumulation import Accumulation, holds_gradient
from .backward import LossReader, PassReader
from .backward_watch import BackwardWatch, Roots
from .by_hand import UpdateByHand
from .evidence import Backward
from .failures import message_of
from .graph import Graph
from .modules.listener import Listener
from .optimizers import inner_optimizer
from .options import CannotRecord, CannotSample, NotByToken, Options
from .passes import Pass, PassObserver, PassWatch
from .phases import Phase, may_follow
from .progress import Pace
from .refusals import require_no_vmap, require_one_thread, require_replayable
from .sampling.eager import EagerRuns
from .sampling.sampler import Sampler
from .sampling.structure import Structure, wants_sampling, why_not_elementwise, why_whole
from .step import Step
from .trained import Trained
from .updates import UpdateWatch

T = TypeVar("T")

# Beyond these a loop is not going to take an update.
_MOST_BACKWARDS = 4096
_MOST_SKIPPED_STEPS = 100


class Session(PassObserver):
    """Subclasses say which model and optimizers are meant, and what becomes of a step."""

    taps_modules = True

    def __init__(self, options: Options) -> None:
        self.options = options
        self.phase = Phase.START
        self.step = Step()
        self.steps_seen = 0
        self.whole_because = ""  # a large model's steps are not sampled
        self._sampler: Sampler | None = None
        self._may_sample = options.may_sample  # until the first pass that is recorded
        self.updates = 0  # those that were skipped over too
        self._turns: Counter[Optimizer] = Counter()  # recorded updates
        self._replayable: WeakSet[torch.nn.Module] = WeakSet()
        self._pace = Pace()  # of those that are skipped over
        self.hooks = hooks = ExitStack()
        self.trained = Trained(
            hooks, self.guard, self.optimizers, self._open_step, self._after_zero
        )
        self._accumulation = Accumulation()
        self._by_hand = UpdateByHand(lambda: self.guard(self._before_update_by_hand))
        self._listener = (
            Listener(hooks, self.guard, self._has_plain_twin)
            if self.taps_modules and options.against != "resume"
            else None
        )
        self._passes = PassWatch(hooks, self.guard, self, self._listener)
        self._backwards = BackwardWatch(hooks, self.guard, self, self._passes, self._listener)
        self._trainer = interception.TrainerWatch(
            hooks, self.guard, self._on_log, options.unattended
        )
        self._pipeline = interception.PipelineWatch(hooks, self.guard, self._keep_raw_gradient)
        UpdateWatch(hooks, self.guard, self.before_update, self.after_update)
        interception.watch_clipping(
            hooks, self.guard, self.before_clipping, self._accumulation.watch
        )
        interception.watch_loss_scaling(hooks, self.guard, self._see_scale, self._skip_update)
        if options.unattended and not options.watched:
            wrap(hooks, sys, "excepthook", self._on_crash)
            interception.make_draws_visible(hooks)

    def optimizers(self) -> Sequence[Optimizer]:
        raise NotImplementedError

    def holds(self, module: torch.nn.Module) -> bool:
        """Whether it is the model, or a part of it."""
        raise NotImplementedError

    def write(self, step: Step) -> bool:
        """False if the recording must end before this step."""
        raise NotImplementedError

    def on_graph(self, graph: Graph) -> None:
        """Of a backward pass that is recorded, before it runs."""

    def on_backward(self, backward: Backward) -> None:
        """After that."""

    def add_log(self, logs: Mapping[str, Any]) -> None:
        """What a Trainer has logged of the step that was written."""

    def on_event(self, event: str, text: str = "") -> None:
        """ "backward", "update", "progress", "writing", "recorded", "done" or "not_by_token"; or,
        with the reason, "error" or "unsampled"."""

    def on_written(self) -> bool:
        """Nothing more will be added to the step. Says whether it was the last."""
        updates = self.updates - self.options.skip
        return updates >= self.steps_wanted or self.steps_seen - updates >= _MOST_SKIPPED_STEPS

    @property
    def steps_wanted(self) -> int:
        """Only an optimizer's second update shows a gradient that is left from its first. So where
        several take turns, the recording may go on for one more round."""
        steps, updates = self.options.steps, self.updates - self.options.skip
        if self.options.may_go_on and 1 in self._turns.values() and len(self._turns) > 1:
            return min(max(steps, updates + 1), 2 * steps)
        return steps

    @property
    def active(self) -> bool:
        return self.phase is not Phase.ENDED

    @property
    def recording(self) -> bool:
        return self.updates >= self.options.skip

    def _open_step(self) -> Step | None:
        return self.step if self.recording else None

    def _enter(self, phase: Phase) -> None:
        if self.active:
            assert may_follow(phase, self.phase), (self.phase, phase)
            self.phase = phase
        self.on_inside(self._passes.inside)

    def on_inside(self, inside: bool) -> None:
        """Operators are watched only in the script's own code between backward and the update."""
        watches = self.phase is Phase.GRADIENT and self.recording and self.trained.zero is None
        watches &= not inside and not self._backwards.under_way
        for mode in (self._by_hand, self._accumulation.watch):
            wanted = watches and (mode is not self._by_hand or bool(self._by_hand.weights))
            (hang_mode if wanted else take_mode_off)(mode)

    def stop(self) -> None:
        self._enter(Phase.ENDED)
        self.hooks.close()

    def end(self) -> None:
        """The loop is over, so an optimizer that has not stepped is not going to."""
        self.guard(self.finish_step)
        self.stop()

    def guard(self, function: Callable[..., T], *arguments: object) -> T | None:
        """Our own errors do not end the script's training."""
        if not self.active:
            return None
        try:
            with self.standing_aside():
                return function(*arguments)
        except Exception as error:
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        self.stop()
        if isinstance(error, NotByToken) and not self.options.by_blocks:
            self.on_event("not_by_token")
        message = message_of(error, self.trained.parameters(), self.samples)
        self.on_event("unsampled" if isinstance(error, CannotSample) else "error", message)

    def _on_crash(
        self, show: Callable[..., None], kind: type, error: Exception, trace: object
    ) -> None:
        """It may be our copies that left the script no memory."""
        show(kind, error, trace)
        if self.phase is not Phase.START and is_out_of_memory(error):
            self._give_up(error)

    def _has_plain_twin(self, module: torch.nn.Module) -> bool:
        options = self.options
        if options.against:
            return options.against == "base"
        return options.reference is not None or models.is_from_transformers(module)

    def on_call(self, module: torch.nn.Module) -> None:
        require_one_thread(module)
        require_no_vmap()
        if torch.is_grad_enabled() and module not in self._replayable:
            require_replayable(module)
            self._replayable.add(module)
        self.trained.called[models.unwrapped(module)] = None
        self.finish_step()

    def wants(self, module: torch.nn.Module) -> bool:
        if models.shell_content(module) is None:
            module = models.uncompiled(module)
            return self.holds(module) or self.trained.steps_some_of(module)
        self.trained.meet_shell(module, self.before_clipping, self._accumulation.watch)
        return False

    def on_other_output(self, output: object) -> None:
        self.step.cached.watch(output)

    def on_pass(self, module: torch.nn.Module) -> bool:
        if self.phase is Phase.UPDATE and self.step.begun:  # a closure, called again
            return False
        if self.phase is Phase.AWAITING_LOG:
            self._after_step()
        if self.phase is Phase.GRADIENT and module.training:
            self._enter(Phase.FORWARD)
        self.trained.called[models.unwrapped(module)] = None  # whose `forward` may be called
        if not self.options.watched:  # a Trainer's log would have to be asked for
            self._trainer.attach()
        self._pipeline.attach()
        if self._listener is not None:
            self._listener.recording = self.recording
        if self.recording and self._may_sample:
            self._choose_effort(models.uncompiled(module))
        return self.active and self.recording

    def _choose_effort(self, model: torch.nn.Module) -> None:
        self._may_sample = False
        if not wants_sampling(model) or self._listener is None:
            return
        if reason := why_whole(model, self.options):
            self.whole_because = reason
            return
        with self._passes.paused():
            structure = Structure(model, self.options.by_blocks)
        self.whole_because = structure.obstacle() or why_not_elementwise(
            structure.weights, self.optimizers()
        )
        if not self.whole_because:
            eager = EagerRuns(structure, self._passes, self._listener)
            self._sampler = Sampler(structure, self.guard, eager)
            self._listener.keeper_for = self._sampler.keeper_for
            self.step.copies = self._sampler.elements

    @property
    def samples(self) -> bool:
        return self._sampler is not None

    def on_pass_begun(self, current: Pass) -> None:
        kind = current.module, current.site, bool(current.inputs)
        self.step.passes[kind] += current.module.training
        current.variables = models.copied(variables_named(self.options.loss_variables))
        if self._sampler is not None:
            self._sampler.see_pass(current)

    def on_inference_ended(self, current: Pass) -> None:
        if (
            self.recording
            and current.module.training
            and self.trained.steps_some_of(current.module)
        ):
            self.step.add_inference(current)

    def on_backward_begun(self) -> None:
        self._enter(Phase.BACKWARD)

    def on_backward_ended(self) -> None:
        self._enter(Phase.GRADIENT)

    def before_backward(self, stack: ExitStack, roots: Roots) -> PassReader | None:
        self.on_event("backward")
        self.finish_step()
        if self.phase is Phase.AWAITING_LOG:
            self._after_step()
        self._enter(Phase.FORWARD)
        if not self.active or (self.optimizers() and not self.recording):
            return None
        if len(self.step.backwards) >= _MOST_BACKWARDS:
            raise CannotRecord(f"after {_MOST_BACKWARDS} backward passes no weight has changed")
        if self.recording:
            groups = self.trained.visible_groups()
            self._may_sample = False
            self._accumulation.before_backward(stack, self.step, groups)
        if self.recording and self._sampler is not None:
            self._sampler.watch_arrivals(stack, self.trained.parameters())
        is_defined_here = self.recording and not self.options.against
        reader = (LossReader if is_defined_here else PassReader)(stack, *roots.tensors())
        if self.recording:
            self.on_graph(reader.graph)
        return reader

    def after_backward(self, reader: PassReader | None, inputs: object) -> None:
        if reader is None:
            return
        self.trained.see_leaves(
            reader.graph.leaves, [each.module for each in reader.graph.cotangents]
        )
        if not self.optimizers():
            later = (each for each in self.trained.leaves if isinstance(each, torch.nn.Parameter))
            self._by_hand.begin(dict.fromkeys([*self.trained.parameters(), *later]))
        if not self.recording:
            return
        with self.replaying():
            backward = reader.finish(list(self._passes.without_gradient))
            backward.keep_to(self.trained.parameters(), inputs)
            if self._sampler is not None:
                self._sampler.after_backward(backward, reader.graph)
        self._passes.without_gradient.clear()
        variables = models.copied(variables_named(self.options.loss_variables))
        for use in backward.uses:
            use.variables = use.variables | variables
        self.step.add_backward(backward, reader.graph, is_nested=self._backwards.under_way > 1)
        self._keep_raw_gradient()
        with self.replaying():
            self.on_backward(backward)

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Our own passes are not the script's."""
        with self._passes.paused():
            earlier, self.phase = self.phase, Phase.WRITING
            try:
                with self._listener.paused() if self._listener else ExitStack():
                    yield
            finally:
                self.phase = earlier if self.active else self.phase

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        """Nor are our own operators."""
        with self._accumulation.watch.standing_aside(), self._by_hand.standing_aside():
            yield

    def _keep_raw_gradient(self) -> None:
        if self.recording:
            trained = self.trained
            self._accumulation.after_backward(self.step, trained.parameters(), trained.leaves)

    def before_clipping(self, parameters: Sequence[torch.Tensor] | None = None) -> dict[str, Any]:
        """Returns the clipping's record, for its threshold."""
        ours = self.trained.parameters()
        chosen = set(ours if parameters is None else parameters)
        record = {"parameters": [each for each in ours if each in chosen]}
        if not self.optimizers() and not self.options.against:  # a part of the update by hand
            return record
        if self.recording and record["parameters"]:
            self._accumulation.take(self.step, record["parameters"])
            self.step.keep_gradient(record["parameters"])
            self.step.clippings.append(record)
        elif not chosen:
            self.step.idle_clippings.append(record)
        return record

    def _before_update_by_hand(self) -> None:
        """Another run is compared with what `.grad` holds now."""
        if self.options.against and self.recording:
            parameters = self.trained.parameters()
            self._accumulation.take(self.step, parameters)
            self.step.keep_gradient(parameters)

    def _see_scale(self, scale: float) -> None:
        self.step.loss_scale = scale

    def _skip_update(self, optimizer: Optimizer) -> None:
        optimizer = inner_optimizer(optimizer)
        self.step.skipped |= optimizer in self.optimizers()
        self.before_update(optimizer)
        self.after_update(optimizer)

    def before_update(self, optimizer: Optimizer, closure: Sequence[object] = ()) -> None:
        """`closure` holds the loss that one has just returned."""
        if self.phase is Phase.WRITING:
            return
        if self.trained.zero is not None and self.trained.zero.stepping:
            if self.recording:
                self.trained.begin_update(self.step, optimizer, replayed=not self.options.against)
            return
        if optimizer in self.step.finished:
            self.finish_step()
        if not self.active or optimizer not in self.optimizers():
            return
        if optimizer not in self.step.begun:
            own = self.trained.parameters([optimizer])
            if self.phase is Phase.START and not any(map(holds_gradient, own)):
                return  # as torch.distributed.checkpoint steps it, to make its state
            if self.phase is Phase.BACKWARD:
                raise CannotRecord(
                    "the optimizer steps inside backward, so no whole gradient ever exists"
                )
            if self.phase is Phase.AWAITING_LOG:
                self._after_step()
            if self.phase is not Phase.UPDATE:
                self._enter(Phase.UPDATE)
            self.step.begun.append(optimizer)
            weights = self._sampler and self._sampler.structure.weights
            if weights and (why := why_not_elementwise(weights, [optimizer])):
                raise CannotSample(why)
            if self.recording:
                self._accumulation.take(self.step, own)
                self.trained.begin_update(self.step, optimizer, replayed=not self.options.against)
            self.trained.count_update(optimizer)
            self._accumulation.note_update(own)
        if closure and optimizer in self.step.snapshots:
            self.step.snapshots[optimizer].add_closure(optimizer, closure[0])

    def after_update(self, optimizer: Optimizer) -> None:
        if self.phase is not Phase.UPDATE or optimizer not in self.step.begun:
            return
        self.step.finished.append(optimizer)
        self._enter(Phase.GRADIENT)
        if self.trained.is_complete(self.step):
            self.finish_step()

    def _after_zero(self, optimizer: Optimizer, skipped: bool) -> None:
        self.step.begun, self.step.finished, self.step.skipped = [optimizer], [optimizer], skipped
        self.finish_step()

    def finish_step(self) -> None:
        """Does nothing unless an optimizer has stepped, or weights were updated by hand."""
        if self.phase not in (Phase.FORWARD, Phase.GRADIENT):
            return
        step, recording = self.step, self.recording
        if not self.optimizers() and self._by_hand.moved():
            self._by_hand.forget_others(self.trained.parameters())
            self.trained.by_hand = self.trained.by_hand or list(self._by_hand.weights)
            step.update_by_hand(self._by_hand, self._accumulation.watch.factors, recording)
            self._accumulation.note_update(self._by_hand.moved())
            self._by_hand.begin(())
        elif not step.finished:
            return
        self._enter(Phase.WRITING)
        self.step = Step(step.copies)
        if self._listener is not None:
            step.heard = self._listener.take()
        if self._sampler is not None:
            step.sample = self._sampler.take()
        self.updates += not step.skipped
        self.on_event("update")
        if not recording:
            if self.updates in _milestones(self.options.skip):
                left = self._pace.left(self.updates, skip := self.options.skip)
                self.on_event("progress", f"let {self.updates} of {skip} updates pass{left}")
            return self._enter(Phase.FORWARD)
        self._turns.update(step.finished)
        with self.replaying():
            step.close("stale-gradient" in self.options.accept)
            is_written = self.active and self.write(step)
        if not is_written:
            return self._finish()
        self.steps_seen += 1
        self.on_event("recorded")
        self._enter(Phase.AWAITING_LOG)
        return None if self._trainer.may_log else self._after_step()

    def _on_log(self, logs: Mapping[str, Any]) -> None:
        if self.phase is Phase.AWAITING_LOG:
            self.add_log(logs)
            self._after_step()

    def _after_step(self) -> None:
        with self.replaying():
            was_last = self.on_written()
        self._finish() if was_last else self._enter(Phase.FORWARD)

    def _finish(self) -> None:
        if self.active:
            self.stop()
            self.on_event("done")


def _milestones(total: int) -> set[int]:
    return {math.ceil(total * tenth / 10) for tenth in range(1, 11)}
