"""Follows a training loop from pass to pass, and has each finished step written."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from . import models
from .objectives.backward import BackwardReader
from .objectives.text import labelled_pieces
from .optimizers import inner_optimizer, is_trained
from .options import CannotRecord, Options
from .shares import Share, gather_shares
from .step import Step, fingerprint
from .step_writer import StepWriter
from .watch import dropout, interception
from .watch.passes import PassWatch
from .watch.patching import wrap
from .watch.updates import UpdateWatch

# Beyond these a loop is not going to take an update.
_MOST_BACKWARDS = 4096
_MOST_SKIPPED_STEPS = 100


class DropoutIsOn(CannotRecord):
    """The one refusal that stops the user's loop, since no step of it could be judged."""


class Session:
    """Subclasses say which model and optimizers are meant, and what follows a recording."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.step = Step()
        self.steps_seen = 0
        self.active = True
        self.writer: StepWriter | None = None
        self._updates = 0  # those that were skipped over too
        self._model: Any = None
        self._trained: dict[str, Any] = {}
        self._idle: set[Any] = set()  # optimizers that sat the last step out
        self._in_backward = self._writing = self._saw_ddp = self._awaits_log = False
        self._hidden_by_hooks: dict[Any, Any] = {}
        self._scaler_may_skip = False

        self.hooks = hooks = ExitStack()
        self._passes = PassWatch(hooks, self.guard, self._wants, self._on_pass)
        self._dropout = dropout.DropoutSwitch(hooks) if options.unattended else None
        self._trainer = interception.TrainerWatch(
            hooks, self.guard, self._on_log, options.unattended
        )
        UpdateWatch(hooks, self.guard, self._before_update, self._after_update)
        interception.watch_clipping(hooks, self.guard, self.before_clipping)
        interception.watch_loss_scaling(hooks, self.guard, self._see_scale, self._after_scaler)
        wrap(hooks, torch.autograd, "backward", self._backward)

    def optimizers(self) -> Sequence[Any]:
        raise NotImplementedError

    def holds(self, module: Any) -> bool:
        """Whether it is the model, or a part of it."""
        raise NotImplementedError

    def choose_model(self, called: Sequence[Any], trained: Sequence[Any]) -> Any:
        raise NotImplementedError

    def on_event(self, event: str, text: str = "") -> None:
        """ "backward", "update", "progress", "recorded", "done", or "error" with its message."""

    def stop(self) -> None:
        self.active = False
        self.hooks.close()

    def end(self) -> None:
        """The loop is over, so an optimizer that has not stepped is not going to."""
        self.guard(self.finish_step)
        self.stop()

    def guard(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self.active:
            return None
        try:
            return function(*arguments)
        except DropoutIsOn as error:
            self.stop()
            raise CannotRecord(str(error)) from None
        except Exception as error:
            self.stop()
            self.on_event(
                "error", str(error) if isinstance(error, CannotRecord) else _describe(error)
            )
            return None

    @property
    def _recording(self) -> bool:
        return self._updates >= self.options.skip

    def _parameters(self, optimizers: Sequence[Any] | None = None) -> list[Any]:
        chosen = self.optimizers() if optimizers is None else optimizers
        every = (each for one in chosen for group in one.param_groups for each in group["params"])
        return [each for each in dict.fromkeys(every) if is_trained(each)]

    def _wants(self, module: Any) -> bool:
        self._saw_ddp |= isinstance(module, torch.nn.parallel.DistributedDataParallel)
        return self.holds(models.uncompiled(module)) and models.shell_content(module) is None

    def _on_pass(self, module: Any) -> bool:
        self.finish_step()
        if self._awaits_log:
            self._after_step()
        self._trainer.attach()
        if self._dropout is not None:
            self._dropout.turn_off(module)
        self.step.passes += module.training
        return self.active and self._recording

    def _backward(
        self, original: Any, tensors: Any, grad_tensors: Any = None, *rest: Any, **keywords: Any
    ) -> Any:
        if torch.compiler.is_compiling() or self._in_backward or self._writing or not self.active:
            return original(tensors, grad_tensors, *rest, **keywords)
        with ExitStack() as stack:
            stack.enter_context(self._passes.paused())  # checkpoints call modules again
            stack.callback(setattr, self, "_in_backward", False)
            self._in_backward = True
            reader = self.guard(self._before_backward, stack, tensors, grad_tensors)
            original(tensors, grad_tensors, *rest, **keywords)
            if reader is not None:
                self.guard(self._after_backward, reader)
        return None

    def _before_backward(
        self, stack: ExitStack, tensors: Any, gradients: Any
    ) -> BackwardReader | None:
        self.on_event("backward")
        self.finish_step()
        if not self.active or not self._recording:
            return None
        step, parameters = self.step, self._parameters()
        refuse_shards(parameters)
        if len(step.backwards) >= _MOST_BACKWARDS:
            raise CannotRecord(
                f"after {_MOST_BACKWARDS} backward passes no torch.optim.Optimizer has taken a step"
            )
        holding = [
            each for each in parameters if each.grad is not None and each.grad.to_dense().any()
        ]
        if not holding and any(each.any() for each in step.raw.values()):
            step.discarded += len(step.backwards)
            step.backwards, step.fingerprints = [], []
        if not step.backwards:
            step.carried = set(holding) & set(self._parameters(list(self._idle)))
            self._hidden_by_hooks = {}
        step.fingerprints.append(fingerprint(parameters))
        for each in parameters:
            if each._backward_hooks and not dist.is_initialized():
                self._see_before_hooks(stack, each)

        roots = [tensors] if torch.is_tensor(tensors) else list(tensors)
        given = (
            [gradients] * len(roots)
            if gradients is None or torch.is_tensor(gradients)
            else gradients
        )
        return BackwardReader(
            stack,
            roots,
            [
                torch.ones_like(root) if each is None else each
                for root, each in zip(roots, given, strict=True)
            ],
        )

    def _see_before_hooks(self, stack: ExitStack, parameter: Any) -> None:
        """A hook on a parameter may clip, so the gradient is also kept as it arrives."""

        def keep(gradient: Any) -> None:
            if gradient is not None:
                self._hidden_by_hooks[parameter] = (
                    self._hidden_by_hooks.get(parameter, 0) + gradient.detach().to_dense()
                )

        hooks = parameter._backward_hooks
        theirs = dict(hooks)
        hooks.clear()
        stack.callback(parameter.register_hook(keep).remove)
        hooks.update(theirs)

    def _after_backward(self, reader: BackwardReader) -> None:
        self.step.backwards.append(reader.finish(list(self._passes.without_gradient)))
        self._passes.without_gradient.clear()
        self.step.after_backward(self._parameters())
        self.step.raw |= self._hidden_by_hooks

    def before_clipping(self, parameters: Sequence[Any] | None = None) -> dict[str, Any]:
        """Returns the clipping's record, for its threshold."""
        ours = self._parameters()
        chosen = set(ours if parameters is None else parameters)
        record = {"parameters": [each for each in ours if each in chosen]}
        if self._recording and record["parameters"]:
            self.step.keep_gradient(record["parameters"])
            self.step.clippings.append(record)
        elif not chosen:
            self.step.idle_clippings.append(record)
        return record

    def _see_scale(self, scale: float) -> None:
        self.step.loss_scale = scale
        self._scaler_may_skip = True

    def _after_scaler(self, optimizer: Any) -> None:
        if self._scaler_may_skip:  # still, so it did not call the optimizer
            optimizer = inner_optimizer(optimizer)
            self.step.skipped |= optimizer in self.optimizers()
            self._before_update(optimizer)
            self._after_update(optimizer)

    def _before_update(self, optimizer: Any) -> None:
        self._scaler_may_skip = False
        if optimizer in self.step.finished:
            self.finish_step()
        if not self.active or optimizer not in self.optimizers() or optimizer in self.step.begun:
            return
        if self._in_backward:
            raise CannotRecord(
                "the optimizer steps inside backward, so no whole gradient ever exists"
            )
        refuse_shards(self._parameters([optimizer]))
        self.step.begun.append(optimizer)
        if self._recording:
            self.step.before_update(optimizer)

    def _after_update(self, optimizer: Any) -> None:
        step = self.step
        if optimizer not in step.begun:
            return
        step.finished.append(optimizer)
        done = set(self._parameters(step.finished))
        others = [each for each in self._parameters() if each not in done and each.grad is not None]
        if not others:
            self.finish_step()

    def finish_step(self) -> None:
        """Does nothing unless an optimizer has stepped."""
        step = self.step
        if not step.finished or not self.active:
            return
        recording, self.step = self._recording, Step()
        self._idle = set(self.optimizers()) - set(step.finished)
        self._updates += not step.skipped
        self.on_event("update")
        if not recording:
            if self._updates in _milestones(self.options.skip):
                self.on_event(
                    "progress", f"let {self._updates} of {self.options.skip} updates pass"
                )
            return
        if self._model is None:
            self._meet_model(step)
        if not step.updates.keys() <= set(self._trained.values()):
            if self.writer is not None and self.writer.trace is not None:
                self.writer.add_notice(
                    f"update {self._updates} trains other tensors, so the recording ended "
                    "before it; begin there to check it"
                )
            self._finish()
            return
        self._writing = True  # the oracles' passes are not the script's
        with self._passes.paused():
            self._write(step)
        self._writing = False
        self.steps_seen += 1
        self.on_event("recorded")
        self._awaits_log = True
        if not self._trainer.may_log:
            self._after_step()

    def _on_log(self, logs: Mapping[str, Any]) -> None:
        if self._awaits_log:
            if self.writer is not None:
                self.writer.add_log(logs)
            self._after_step()

    def _after_step(self) -> None:
        self._awaits_log = False
        updates = self._updates - self.options.skip
        if updates >= self.options.steps or self.steps_seen - updates >= _MOST_SKIPPED_STEPS:
            self._finish()

    def _finish(self) -> None:
        self.stop()
        self.on_event("done")

    def _meet_model(self, step: Step) -> None:
        called = [use.module for backward in step.backwards for use in backward.uses]
        touched = {each for module in called for each in module.parameters()}
        # An optimizer that has had no part in this step belongs to another run, unless a pass
        # is still waiting for its backward, as a GAN's generator is.
        waiting = step.passes > len(step.backwards)
        trained = self._parameters(
            [
                each
                for each in self.optimizers()
                if waiting or each in step.finished or touched & set(self._parameters([each]))
            ]
        )
        self._model = self.choose_model(called, trained)
        wanted = set(trained)
        self._trained = {
            name: each for name, each in self._model.named_parameters() if each in wanted
        }
        if not dist.is_initialized() or dist.get_rank() == 0:
            self.writer = StepWriter(self._model, self._trained, self.options)

    def _write(self, step: Step) -> None:
        shares = gather_shares(step, self._model, self._trained, self._saw_ddp)
        if not self.options.unattended:
            self._refuse_dropout(shares)
        if self.writer is not None:
            which = f"update {self._updates - self.options.skip} of {self.options.steps}"
            self.on_event("progress", f"recording {'a skipped step' if step.skipped else which}")
            was_on = self._dropout is not None and self._dropout.was_on
            self.writer.write(step, shares, ["dropout was turned off for this run"] * was_on)
        if len(shares) > 1:
            dist.barrier()  # so that every rank may now read the trace

    def _refuse_dropout(self, shares: Sequence[Share]) -> None:
        uses = [use for each in shares for backward in each.backwards for use in backward.uses]
        labelled = any(each.given for each in shares) or labelled_pieces(uses)
        rates = dropout.rates_in_use(self._model)
        if labelled and rates and any(use.drew_random_numbers for use in uses):
            raise DropoutIsOn(
                f"dropout is on ({', '.join(rates[:3])}{', ...' * (len(rates) > 3)}), so no "
                "reference can repeat the step; set every rate to 0 for this run"
            )


def refuse_shards(parameters: Sequence[Any]) -> None:
    sharded = (
        type(each).__name__ in ("DTensor", "FlatParameter")
        or hasattr(each, "_fsdp_flattened")
        or hasattr(each, "ds_id")
        for each in parameters
    )
    if any(sharded):
        raise CannotRecord(
            "the parameters are sharded, which the recorder cannot follow; check the script "
            "without sharding, or gather them and use TraceWriter"
        )


def _milestones(total: int) -> set[int]:
    return {math.ceil(total * tenth / 10) for tenth in range(1, 11)}


def _describe(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"the trace could not be written: {error}"
    ours = [
        each
        for each in traceback.extract_tb(error.__traceback__)
        if str(Path(__file__).parent) in each.filename
    ]
    place = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}"
    return f"the recorder failed on this loop ({type(error).__name__} at {place}: {error})"
