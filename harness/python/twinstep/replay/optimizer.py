"""Replays the step of an optimizer that Twinstep cannot define: by its own code, on whole tensors,
uncompiled and without the script's hooks."""

from contextlib import ExitStack

import torch
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer

from ..capture.layouts.parts import whole
from ..capture.optimizer_copies import Snapshot, copy_of, parameters_of
from ..capture.step import Step, TensorUpdate
from ..support.asserts import drop_dtype_guards
from ..support.causes import cause_of, is_out_of_memory
from ..support.draws import Draws, give_draws, record_draws, whole_giver
from ..support.generators import GeneratorStates
from ..support.operators import Arguments, Keywords, Mode, floats_in
from .arithmetic import RealDouble, is_product


class _Mixing(Mode):
    """Changes nothing, and notes whether some result depends on several elements of a tensor."""

    seen = False

    def call(self, operator: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        result = operator(*args, **kwargs)
        largest = [max((t.numel() for t in floats_in(each)), default=0) for each in (args, result)]
        self.seen |= is_product(operator) or (0 < largest[1] < largest[0] and not operator.is_view)
        return result


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _step(snapshot: Snapshot, optimizer: Optimizer, stack: ExitStack) -> list[torch.Tensor]:
    """Returns its new weights."""
    parameters, closures = parameters_of(optimizer), list(snapshot.closures)

    def closure() -> object:
        loss, gradients = closures.pop(0)
        for each, gradient in zip(parameters, gradients, strict=True):
            each.grad = None if gradient is None else gradient.to(each.dtype, copy=True)
        return loss

    for when in ("pre", "post"):
        hooks = getattr(torch_optimizer, f"_global_optimizer_{when}_hooks")
        stack.callback(hooks.update, hooks.copy())
        hooks.clear()
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    with torch.no_grad():
        optimizer.step(*[closure] * bool(closures))
    return [each.detach() for each in parameters]


def _runs(snapshot: Snapshot) -> tuple[list[torch.Tensor], list[torch.Tensor], bool]:
    """The new weights in fp64 and as written, and whether the step mixes elements."""
    mixing, draws = _Mixing(), Draws()
    with ExitStack() as stack:
        stack.callback(GeneratorStates.now().restore)
        snapshot.states.restore()
        optimizer, draws = copy_of(snapshot.optimizer, lambda each: each), record_draws(stack)
        stack.enter_context(mixing)
        narrow = _step(snapshot, optimizer, stack)
    try:
        with ExitStack() as stack:
            optimizer = copy_of(snapshot.optimizer, _widened)
            give_draws(stack, whole_giver(draws), snapshot.states)
            drop_dtype_guards(stack, set())
            stack.enter_context(RealDouble())
            return _step(snapshot, optimizer, stack), narrow, mixing.seen
    except Exception as error:  # a kernel may have no fp64, and is then only repeated
        if is_out_of_memory(error):
            raise
        return narrow, narrow, mixing.seen


def keep_replays(update: TensorUpdate, truth: torch.Tensor, as_written: torch.Tensor) -> None:
    """`truth` is the change, and `as_written` the new weights. The judge allows for the rounding of
    those itself, so the noise is what goes beyond it."""
    rounded = (whole(update.weights) + truth).to(as_written.dtype)
    update.replays = {
        "plain0_change": truth,
        "plain1_change": truth + (as_written.double() - rounded),
    }


def replay_updates(step: Step) -> None:
    """Every rank calls this together, since an optimizer may talk to the others."""
    for optimizer, snapshot in step.snapshots.items():
        failure = snapshot.failure
        try:
            wide, narrow, mixes = ((), (), False) if failure else _runs(snapshot)
        except Exception as error:  # the user's code may raise anything
            if is_out_of_memory(error):
                raise
            failure = cause_of(error)
        if failure:
            step.update_obstacle = f"{type(optimizer).__name__} cannot be replayed ({failure})"
            continue
        for tensor, true, own in zip(parameters_of(optimizer), wide, narrow, strict=True):
            if tensor in step.updates and tensor not in step.stepped_twice:
                update = step.updates[tensor]
                keep_replays(update, true.double() - whole(update.weights), own)
                update.mixes_elements = mixes
    step.snapshots = {}
    for tensor, update in step.updates.items():
        if update.optimizer is None:  # by hand, so its operators have run in fp64 already
            keep_replays(update, update.replays["plain0_change"], tensor.detach())
