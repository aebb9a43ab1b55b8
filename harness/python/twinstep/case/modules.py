"""Cases of one module: against its plain twin, or against a law."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..replay.arithmetic import RealDouble
from ..support import models
from . import programs
from .failure import Draft, Failure, allowance, distance
from .pickling import Patch, pickled
from .programs import Case
from .shrinking import Inputs, shrunk


@contextmanager
def _patched(patches: Sequence[Patch]) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        yield


def _named(model: torch.nn.Module, path: str) -> torch.nn.Module:
    return next(one for name, one in model.named_modules() if models.plain_name(name) == path)


def _calls_of(model: torch.nn.Module, module: torch.nn.Module, saved: Case) -> Iterator[Case]:
    """As it is called in each pass. A cache of keys and values is left out."""
    device = next(model.parameters()).device.type
    found: list[Case] = []

    def keep(_: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        kwargs = {key: None if "Cache" in type(e).__name__ else e for key, e in kwargs.items()}
        inputs = models.copied((args, kwargs))
        floats = [e for e in tree_leaves(inputs) if torch.is_tensor(e) and e.is_floating_point()]
        masks = {id(each) for key, each in models.tensors_in(inputs) if "mask" in key}
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        numbers = [i for i, each in enumerate(floats) if id(each) in masks]
        found.append(Case(inputs=inputs, masks=numbers, device=device, autocast=autocast))

    for (args, kwargs), autocast in saved.inputs:
        hook = module.register_forward_pre_hook(keep, with_kwargs=True)
        with hook, torch.no_grad(), torch.autocast(device, autocast, enabled=autocast is not None):
            model(*args, **kwargs)
        yield from found
        found.clear()


def _plain_twin(folder: Path, model: torch.nn.Module, saved: Case, path: str) -> Case:
    """The user's, or else the library's without any patch."""
    files = (each / "plain.pt" for each in (folder, folder.parent))
    if (file := next(filter(Path.exists, files), None)) is not None:
        plain, patches = programs.load(torch.load(file, weights_only=False))
        return Case(
            module=_named(plain, models.plain_name(f"{saved.path}.{path}")), patches=patches
        )
    whole, own = models.without_peft(model), _named(model, path)
    with torch.device("meta"):
        plain = type(whole)(whole.config)
    inner = next(name for name, each in whole.named_modules() if each is own)
    return Case(module=_named(plain, models.plain_name(inner)), patches=[])


def _take_state(plain: torch.nn.Module, module: torch.nn.Module) -> None:
    plain.to_empty(
        device=next(itertools.chain(module.parameters(), module.buffers(), [torch.ones(())])).device
    )
    own = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    for name, each in itertools.chain(plain.named_parameters(), plain.named_buffers()):
        each.data = own[name].detach().clone()
        each.requires_grad_(own[name].requires_grad)
    plain.train(module.training)


def _against_plain(
    failure: Failure, subject: Case, plain: Case, call: Case, inputs: Inputs
) -> Case | None:
    case = Case(**vars(call) | {"inputs": inputs})
    with _patched(subject.patches):
        found = programs.results(subject.module, case)
    wide = tree_map_only(torch.Tensor, lambda e: e.double() if e.is_floating_point() else e, inputs)
    with _patched(plain.patches):
        narrow = programs.results(plain.module, case)
        with RealDouble():
            truth = programs.results(
                plain.wide, Case(**vars(case) | {"inputs": wide, "autocast": None})
            )
    for name in found.keys() & truth.keys():
        if name.startswith("output") != (failure.direction == "forward"):
            continue
        allowed = allowance(failure, truth[name], distance(narrow[name], truth[name]))
        if truth[name].isfinite().all() and not distance(found[name], truth[name]) < 2 * allowed:
            return Case(**vars(case), result=name, expected=truth[name], allowed=allowed)
    return None


def _against_finite(subject: Case, call: Case, inputs: Inputs) -> Case | None:
    case = Case(**vars(call) | {"inputs": inputs}, allowed=0)
    with _patched(subject.patches):
        found = programs.results(subject.module, case)
    case.result = next((name for name, each in found.items() if not each.isfinite().all()), None)
    is_given_one = any(each.isnan().any() for _, each in models.tensors_in(inputs))
    return None if case.result is None or is_given_one else case


def _against_causal(subject: Case, call: Case, inputs: Inputs) -> Case | None:
    first = next(each for each in tree_leaves(inputs) if torch.is_tensor(each))
    for position in reversed(range(1, first.shape[1] if first.dim() == 3 else 0)):
        case = Case(**vars(call) | {"inputs": inputs}, position=position)
        with _patched(subject.patches):
            expected, actual = programs.against_causal(subject.module, case)
        case.allowed = 4 * torch.finfo(actual.dtype).eps * float(expected.double().norm())
        if distance(actual, expected) > 2 * case.allowed:
            return case
    return None


def module_cases(failure: Failure, folder: Path) -> Iterator[Draft]:
    for file in sorted(folder.glob("module-*.pt")) if failure.module is not None else ():
        with suppress(Exception):  # the user's code may raise anything
            yield from _cases_in(failure, folder, torch.load(file, weights_only=False))


def _cases_in(failure: Failure, folder: Path, saved: Case) -> Iterator[Draft]:
    path = (failure.module or "").removeprefix(saved.path).lstrip(".")
    fail: Callable[..., Case | None]
    model, patches = programs.load(saved.code)
    subject = Case(module=_named(model, path), patches=patches)
    code = pickled(subject.module, patches, like=saved.code)  # while its script is the loaded one
    if failure.cause == "not-finite":
        program, fail = programs.against_finite, partial(_against_finite, subject)
    elif failure.cause == "sees-future":
        program, fail = programs.against_causal, partial(_against_causal, subject)
    else:
        plain = _plain_twin(folder, model, saved, path)
        _take_state(plain.module, subject.module)
        plain.wide = copy.deepcopy(plain.module).double()
        program, fail = programs.against_plain, partial(_against_plain, failure, subject, plain)
    with _patched(patches):
        calls = list(_calls_of(model, subject.module, saved))
    for call in calls:
        if (case := shrunk(call.inputs, partial(fail, call))) is not None:
            yield Draft(program, code, case)
