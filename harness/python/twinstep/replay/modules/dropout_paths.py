"""Checks the hand-written backward passes whose code was switched off with the dropout.

One pass is repeated with the rates as the script set them. Each autograd Function that then draws
random numbers, gets other arguments, or runs at all is held against finite differences.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

import torch

from ...capture.dropout import DropoutSwitch
from ...capture.evidence import Use
from ...capture.modules.functions import FunctionCall, FunctionWatch
from ...capture.modules.listener import Heard
from ...support import models
from ...support.borrowing import borrowed
from ...support.causes import cause_of
from ...support.generators import GeneratorStates
from ...support.patching import wrap
from .differences import Findings, check_function
from .evidence import within

_REMEDY = "set its rate to 0 in the script to decide the rest"


def check_dropout_paths(
    model: torch.nn.Module,
    uses: Sequence[Use],
    heard: Heard,
    switch: DropoutSwitch,
    roundoff: float,
) -> Findings:
    """`uses` are a step's passes. The first of each module is repeated."""
    findings = Findings()
    rates = {heard.paths[each]: own for each, own in switch.silenced.items() if each in heard.paths}
    recorded = [
        (within(heard.paths[each.model], each.path), each)
        for each in heard.functions
        if each.model in heard.paths
    ]
    with ExitStack() as stack:
        stack.callback(GeneratorStates.now().restore)
        stack.enter_context(switch.functions_on())
        for use in {each.module: each for each in reversed(uses)}.values():
            try:
                calls = _calls_with_dropout(model, use, rates)
            except Exception as error:  # the user's code may raise anything
                text = f"no pass could be repeated with its dropout on ({cause_of(error)})"
                if any(path in rates for path, _ in recorded):
                    findings.undecided = f"{text}, so its kernels were not checked; {_REMEDY}"
                else:
                    findings.notices.append(text)
                continue
            for call in reversed(calls):  # as backward meets them
                twins = (each for path, each in recorded if path == call.path)
                if call.drew_random_numbers or not any(_is_same(call, each) for each in twins):
                    _check(call, roundoff, findings)
    return findings


def _check(call: FunctionCall, roundoff: float, findings: Findings) -> None:
    known = len(findings.measures)
    check_function(call, call.path, roundoff, findings)
    if len(findings.measures) == known:
        findings.undecided = (
            f"with dropout on, the backward of {call.name} could not be checked; draw its mask "
            f"from PyTorch's generator or from a seed that is an argument, or {_REMEDY}"
        )


def _is_same(call: FunctionCall, other: FunctionCall) -> bool:
    """Activations differ after any dropout. A rate, a seed or a mask is among the rest."""

    def same(a: object, b: object) -> bool:
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            return bool(a.dtype == b.dtype and torch.equal(a, b))
        plain = int | float | str | None
        return a == b if isinstance(a, plain) and isinstance(b, plain) else type(a) is type(b)

    ours, theirs = (dict(enumerate(each.args)) | each.kwargs for each in (call, other))
    return (
        call.function is other.function
        and ours.keys() == theirs.keys()
        and all(key in call.tracked or same(each, theirs[key]) for key, each in ours.items())
    )


def _calls_with_dropout(
    model: torch.nn.Module, use: Use, rates: Mapping[str, Mapping[str, float]]
) -> list[FunctionCall]:
    """Each has its path in the model, and the cotangents that random ones at the outputs give."""
    module = model.get_submodule(use.module)
    paths = {each: models.plain_name(path) for path, each in model.named_modules()}
    running = [paths[module]]

    def call(
        original: Callable[..., object], called: torch.nn.Module, *args: object, **kwargs: object
    ) -> object:
        running.append(paths.get(called, running[-1]))
        try:
            return original(called, *args, **kwargs)
        finally:
            running.pop()

    with ExitStack() as stack:
        stack.enter_context(borrowed(module))
        stack.enter_context(torch.enable_grad())
        for each, training in zip(module.modules(), use.modes, strict=False):
            each.training = training
            vars(each).update(rates.get(paths[each], {}))
        wrap(stack, torch.nn.Module, "__call__", call)
        watch = FunctionWatch(
            stack, lambda function, *args: function(*args), lambda: (module, running[-1], None)
        )
        device = next(module.parameters()).device.type
        with torch.autocast(device, use.autocast, enabled=use.autocast is not None):
            output = module(*models.copied(use.args), **models.copied(use.kwargs))
        roots = [each for _, each in models.tensors_in(output) if each.requires_grad]
        if roots:
            torch.autograd.backward(roots, [torch.randn_like(each) for each in roots])
        return watch.take()
