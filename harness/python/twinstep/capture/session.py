"""Follows a training loop from pass to pass, and has each finished step written."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from ..recording.step_output import StepOutput
from ..recording.step_writer import StepWriter
from ..support import models
from ..support.causes import is_out_of_memory
from ..support.patching import wrap
from . import dropout, interception
from .backward import BackwardReader, PassReader
from .failures import DropoutIsOn, message_of
from .layouts.layout import Layout, complete
from .layouts.parts import is_flat, local
from .layouts.pipeline import pipeline_layout
from .layouts.zero import ZeroWatch, has_master_weights
from .modules.listener import Listener
from .optimizers import inner_optimizer, is_trained
from .options import CannotRecord, Options
from .passes import PassWatch
from .step import Step, fingerprint
from .updates import UpdateWatch

# Beyond these a loop is not going to take an update.
_MOST_BACKWARDS = 4096
_MOST_SKIPPED_STEPS = 100


class Session:
    """Subclasses say which model and optimizers are meant, and what follows a recording."""

    taps_modules = True

    def __init__(self, options: Options) -> None:
        self.options = options
        self.step = Step()
        self.steps_seen = 0
        self.active = True
        self.output: StepOutput | None = None
        self._updates = 0  # those that were skipped over too
        self._trained: set[Any] = set()  # as the optimizers hold them
        self._shells: list[Any] = []  # the wrappers of DDP, FSDP1 and DeepSpeed
        self._zero: ZeroWatch | None = None
        self._idle: set[Any] = set()  # optimizers that sat the last step out
        self._in_backward = self._writing = self._awaits_log = False
        self._hidden_by_hooks: dict[Any, Any] = {}
        self._scaler_may_skip = self._has_trained = False
        self._end_listening: Callable[[], None] = lambda: None

        self.hooks = hooks = ExitStack()
        self._dropout = dropout.DropoutSwitch(hooks) if options.unattended else None
        self._listener = (
            Listener(hooks, self.guard, self._has_plain_twin, self._dropout)
            if self.taps_modules and options.against != "resume"
            else None
        )
        self._passes = PassWatch(
            hooks, self.guard, self._wants, self._on_pass, self.on_call, self._listener
        )
        self._trainer = interception.TrainerWatch(
            hooks, self.guard, self._on_log, options.unattended
        )
        self._pipeline = interception.PipelineWatch(hooks, self.guard, self._keep_raw_gradient)
        UpdateWatch(hooks, self.guard, self._before_update, self._after_update)
        interception.watch_clipping(hooks, self.guard, self.before_clipping)
        interception.watch_loss_scaling(hooks, self.guard, self._see_scale, self._after_scaler)
        wrap(hooks, torch.autograd, "backward", self._backward)
        if options.unattended:
            wrap(hooks, sys, "excepthook", self._on_crash)

    def optimizers(self) -> Sequence[Any]:
        raise NotImplementedError

    def holds(self, module: Any) -> bool:
        """Whether it is the model, or a part of it."""
        raise NotImplementedError

    def choose_model(self, called: Sequence[Any], trained: Sequence[Any]) -> Any:
        raise NotImplementedError

    def on_event(self, event: str, text: str = "") -> None:
        """ "backward", "update", "progress", "writing", "recorded", "done", or "error" with why."""

    def on_call(self, module: Any) -> None:
        """An outermost module is about to be called."""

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
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        self.stop()
        self.on_event("error", message_of(error, sum(each.numel() for each in self._parameters())))

    def _on_crash(
        self, show: Callable[..., None], kind: type, error: Exception, trace: object
    ) -> None:
        """It may be our copies that left the script no memory."""
        show(kind, error, trace)
        if self._has_trained and is_out_of_memory(error):
            self._give_up(error)

    @property
    def writer(self) -> StepWriter | None:
        return None if self.output is None else self.output.writer

    @property
    def _recording(self) -> bool:
        return self._updates >= self.options.skip

    def _parameters(self, optimizers: Sequence[Any] | None = None) -> list[Any]:
        if self._zero is not None:
            return self._zero.masters
        chosen = self.optimizers() if optimizers is None else optimizers
        every = (each for one in chosen for group in one.param_groups for each in group["params"])
        return [each for each in dict.fromkeys(every) if is_trained(each)]

    def _has_plain_twin(self, module: Any) -> bool:
        options = self.options
        if options.against:
            return options.against == "base"
        return options.reference is not None or models.is_from_transformers(module)

    def _wants(self, module: Any) -> bool:
        if models.shell_content(module) is None:
            return self.holds(models.uncompiled(module))
        if module not in self._shells:
            self._meet_shell(module)
        return False

    def _meet_shell(self, shell: Any) -> None:
        if models.is_deepspeed_engine(shell) and has_master_weights(shell):
            self._zero = ZeroWatch(
                self.hooks,
                self.guard,
                shell,
                lambda: self.step if self._recording else None,
                self._after_zero,
            )
        elif hasattr(shell, "_fsdp_wrapped_module"):
            interception.watch_fsdp1_clipping(self.hooks, self.guard, self.before_clipping, shell)
        elif not models.is_ddp(shell):
            return
        self._shells.append(shell)

    def _on_pass(self, module: Any) -> bool:
        self.finish_step()
        if self._awaits_log:
            self._after_step()
        self._trainer.attach()
        self._pipeline.attach()
        if self._dropout is not None:
            self._dropout.turn_off(module)
        self.step.passes += module.training
        if self._listener is not None:
            self._listener.recording = self._recording
        return self.active and self._recording

    def _backward(
        self, original: Any, tensors: Any, grad_tensors: Any = None, *rest: Any, **keywords: Any
    ) -> Any:
        if torch.compiler.is_compiling() or self._writing or not self.active:
            return original(tensors, grad_tensors, *rest, **keywords)
        with ExitStack() as stack:
            if self._in_backward:
                self.guard(self._before_inner_backward, stack, tensors, grad_tensors)
                return original(tensors, grad_tensors, *rest, **keywords)
            stack.enter_context(self._passes.paused())  # checkpoints call modules again
            stack.callback(setattr, self, "_in_backward", False)
            self._in_backward = True
            reader = self.guard(self._before_backward, stack, tensors, grad_tensors)
            original(tensors, grad_tensors, *rest, **keywords)
            if reader is not None:
                self.guard(self._after_backward, reader)
        return None

    def _before_inner_backward(self, stack: ExitStack, tensors: Any, gradients: Any) -> None:
        if self._listener is not None:
            self._listener.before_inner_backward(stack, *_roots(tensors, gradients))

    def _before_backward(
        self, stack: ExitStack, tensors: Any, gradients: Any
    ) -> BackwardReader | PassReader | None:
        self.on_event("backward")
        self._has_trained = True
        self.finish_step()
        if not self.active or not self._recording:
            return None
        step, parameters = self.step, self._parameters()
        if len(step.backwards) >= _MOST_BACKWARDS:
            raise CannotRecord(
                f"after {_MOST_BACKWARDS} backward passes no torch.optim.Optimizer has taken a step"
            )
        holding = list(filter(_holds_gradient, parameters))
        visible = self._zero is None and not any(map(is_flat, parameters))
        if visible and not holding and any(local(each).any() for each in step.raw.values()):
            step.discarded += len(step.backwards)
            step.backwards, step.fingerprints = [], []
        if not step.backwards:
            step.carried = set(holding) & set(self._parameters(list(self._idle)))
            self._hidden_by_hooks = {}
        step.fingerprints.append(fingerprint(parameters))
        for each in parameters:
            if each._backward_hooks and not dist.is_initialized():
                self._see_before_hooks(stack, each)

        roots, given = _roots(tensors, gradients)
        reader = (PassReader if self.options.against else BackwardReader)(stack, roots, given)
        if self._listener is not None:
            graph = reader.graph
            listening = stack.enter_context(ExitStack())
            self._end_listening = listening.close
            listening.enter_context(
                self._listener.in_backward(
                    list(graph.cotangents), roots, given, graph.product_dtype
                )
            )
            listening.enter_context(
                self._passes.paused(listening=any(each.tapped for each in graph.cotangents))
            )
        return reader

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

    def _after_backward(self, reader: BackwardReader | PassReader) -> None:
        self._end_listening()
        self.step.backwards.append(reader.finish(list(self._passes.without_gradient)))
        self._passes.without_gradient.clear()
        self._keep_raw_gradient()
        self.step.raw |= self._hidden_by_hooks

    def _keep_raw_gradient(self) -> None:
        if self._recording:
            self.step.after_backward(self._parameters())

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
        if self._zero is not None and self._zero.stepping:
            if self._recording:
                self.step.before_update(optimizer)
            return
        if optimizer in self.step.finished:
            self.finish_step()
        if not self.active or optimizer not in self.optimizers() or optimizer in self.step.begun:
            return
        if not self._has_trained and not any(map(_holds_gradient, self._parameters([optimizer]))):
            return  # as torch.distributed.checkpoint steps it, to make its state
        self._has_trained = True
        if self._in_backward:
            raise CannotRecord(
                "the optimizer steps inside backward, so no whole gradient ever exists"
            )
        self.step.begun.append(optimizer)
        if self._recording:
            self.step.before_update(optimizer)

    def _after_update(self, optimizer: Any) -> None:
        step = self.step
        if optimizer not in step.begun:
            return
        step.finished.append(optimizer)
        done = set(self._parameters(step.finished))
        others = [each for each in self._parameters() if each not in done]
        # All ranks must agree, and FSDP1 gives an empty shard no gradient.
        if not any(each.grad is not None or is_flat(each) for each in others):
            self.finish_step()

    def _after_zero(self, optimizer: Any, skipped: bool) -> None:
        self.step.begun, self.step.finished, self.step.skipped = [optimizer], [optimizer], skipped
        self.finish_step()

    def finish_step(self) -> None:
        """Does nothing unless an optimizer has stepped."""
        step = self.step
        if not step.finished or not self.active:
            return
        recording, self.step = self._recording, Step()
        if self._listener is not None:
            step.heard = self._listener.take()
        self._idle = set(self.optimizers()) - set(step.finished)
        self._updates += not step.skipped
        self.on_event("update")
        if not recording:
            if self._updates in _milestones(self.options.skip):
                self.on_event(
                    "progress", f"let {self._updates} of {self.options.skip} updates pass"
                )
            return
        if not self._trained:
            self._meet_model(step)
        if not step.updates.keys() <= self._trained:
            if self.writer is not None and self.writer.trace is not None:
                self.writer.add_notice(
                    f"update {self._updates} trains other tensors, so the recording ended "
                    "before it; begin there to check it"
                )
            self._finish()
            return
        self._writing = True  # the oracles' passes are not the script's
        with self._passes.paused(), self._listener.paused() if self._listener else ExitStack():
            self.write(step)
        self._writing = False
        self.steps_seen += 1
        self.on_event("recorded")
        self._awaits_log = True
        if not self._trainer.may_log:
            self._after_step()

    def _on_log(self, logs: Mapping[str, Any]) -> None:
        if self._awaits_log:
            self.add_log(logs)
            self._after_step()

    def add_log(self, logs: Mapping[str, Any]) -> None:
        if self.writer is not None:
            self.writer.add_log(logs)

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
        layout = (self._zero.layout() if self._zero else pipeline_layout(trained)) or Layout(
            self.choose_model(called, trained)
        )
        self._trained = set(trained)
        self.output = StepOutput(
            complete(layout, self._shells), trained, self.options, self.on_event
        )

    def write(self, step: Step) -> None:
        assert self.output is not None
        which = f"update {self._updates - self.options.skip} of {self.options.steps}"
        was_on = self._dropout is not None and self._dropout.was_on
        self.output.write(step, which, ["dropout was turned off for this run"] * was_on)


def _roots(tensors: Any, gradients: Any) -> tuple[list[Any], list[Any]]:
    """From the arguments of `backward`."""
    roots = [tensors] if torch.is_tensor(tensors) else list(tensors)
    given = (
        [gradients] * len(roots) if gradients is None or torch.is_tensor(gradients) else gradients
    )
    return roots, [
        torch.ones_like(root) if each is None else each
        for root, each in zip(roots, given, strict=True)
    ]


def _holds_gradient(tensor: Any) -> bool:
    return tensor.grad is not None and bool(local(tensor.grad).to_dense().any())


def _milestones(total: int) -> set[int]:
    return {math.ceil(total * tenth / 10) for tenth in range(1, 11)}
