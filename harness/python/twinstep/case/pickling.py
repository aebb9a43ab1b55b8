"""Pickles a user's objects so that programs.load can make them without running the script."""

import ast
import copyreg
import functools
import importlib
import io
import pickle
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace

import torch

from ..support import models
from .programs import Case

_SCRIPTS = ("__main__", "__mp_main__", "<run_path>", "checked_script")
_LARGEST_VARIABLE = 1 << 20  # bytes

Definition = type | FunctionType
Patch = tuple[object, str, object]


def _home_of(definition: Definition) -> str:
    """functools.wraps gives a function another's `__module__`."""
    is_function = isinstance(definition, FunctionType)
    return str(definition.__globals__.get("__name__") if is_function else definition.__module__)  # type: ignore[union-attr]


def _name_of(definition: Definition) -> str:
    is_disguised = isinstance(definition, FunctionType) and hasattr(definition, "__wrapped__")
    name = definition.__code__.co_name if is_disguised else definition.__qualname__  # type: ignore[union-attr]
    return name.rpartition("<locals>.")[2]


class _Pickler(pickle.Pickler):
    """A module loses the hooks and attributes that cannot be pickled, such as ours."""

    met: list[Definition]  # of the script

    def reducer_override(self, value: object) -> object:  # type: ignore[override]
        if isinstance(value, type | FunctionType):
            if _home_of(value).partition(".")[0] == "twinstep" or "<" in _name_of(value):
                raise pickle.PicklingError("it cannot be imported")
            if _home_of(value) in _SCRIPTS:
                self.met.append(value)
                return pkgutil.resolve_name, (f"checked_script:{_name_of(value)}",)
        elif isinstance(value, ModuleType) and value.__name__ not in _SCRIPTS:
            return importlib.import_module, (value.__name__,)
        elif isinstance(value, MethodType):
            return functools.partial, (value.__func__, value.__self__)
        elif isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            state = {key: _without_hooks(key, each) for key, each in vars(value).items()}
            kept = {key: each for key, each in state.items() if _can_pickle(each)}
            return copyreg.__newobj__, (models.class_of(value),), kept  # type: ignore[attr-defined]
        return NotImplemented


class _Trial(_Pickler):
    def persistent_id(self, value: object) -> object:
        return 0 if isinstance(value, torch.Tensor | torch.nn.Module) else None


def _can_pickle(value: object) -> bool:
    trial = _Trial(io.BytesIO())
    trial.met = []
    with suppress(Exception):  # pickling runs the user's code
        trial.dump(value)
        return True
    return False


def _without_hooks(key: str, value: object) -> object:
    if key.endswith("_hooks") and isinstance(value, dict):
        return type(value)((number, each) for number, each in value.items() if _can_pickle(each))
    return value


def _dumps(value: object, met: list[Definition]) -> bytes:
    pickler = type("Pickler", (_Pickler,), {"met": met})
    file = io.BytesIO()
    torch.save(value, file, SimpleNamespace(Pickler=pickler, __name__="pickle"))
    return file.getvalue()


def _functions_of(definition: Definition) -> Iterator[FunctionType]:
    for each in vars(definition).values() if isinstance(definition, type) else [definition]:
        each = getattr(each, "fget", getattr(each, "__func__", each))
        while isinstance(each, FunctionType):
            yield each
            each = getattr(each, "__wrapped__", None)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        yield from _names_in(each) if isinstance(each, CodeType) else ()


def _variables_of(definition: Definition) -> Iterator[tuple[str, object]]:
    for each in _functions_of(definition):
        if _home_of(each) in _SCRIPTS:
            names = (name for name in _names_in(each.__code__) if name in each.__globals__)
            yield from ((name, each.__globals__[name]) for name in names)
            for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True):
                with suppress(ValueError):  # it is empty
                    yield name, cell.cell_contents
    for base in definition.__bases__ if isinstance(definition, type) else ():
        yield base.__name__, base


def _constants_in(script: str) -> dict[str, object]:
    body = ast.parse(Path(script).read_bytes()).body
    plain = (e for e in body if isinstance(e, ast.Assign) and isinstance(e.value, ast.Constant))
    return {ast.unparse(each.targets[0]): ast.literal_eval(each.value) for each in plain}


def patches_of(model: torch.nn.Module) -> list[Patch]:
    """Functions from elsewhere that stand in its libraries' classes and modules."""
    classes = {one for each in model.modules() for one in models.class_of(each).__mro__[:-1]}
    homes = {sys.modules.get(each.__module__) for each in classes} | {torch.nn.functional}
    patches: list[Patch] = []
    for owner in (*classes, *filter(None, homes)):
        home = owner.__module__ if isinstance(owner, type) else owner.__name__
        usual = {home.partition(".")[0], "torch", "twinstep", *sys.stdlib_module_names}
        for name, each in vars(owner).items() if home not in _SCRIPTS else ():
            is_foreign = (
                isinstance(each, FunctionType) and _home_of(each).split(".")[0] not in usual
            )
            if is_foreign and _can_pickle((owner, each)):
                patches.append((owner, name, each))
    return patches


def pickled(subject: object, patches: list[Patch], like: Case | None = None) -> Case:
    """With the script's variables that its code names. Constants are left to the script's text.
    `like` is the pickle that it is a part of, if it was loaded from one."""
    met: list[Definition] = []
    code = _dumps((subject, patches), met)
    if like is not None:
        return Case(**vars(like) | {"subject": code, "script": like.script if met else ""})
    files = (
        one.__globals__["__file__"]
        for each in met
        for one in _functions_of(each)
        if _home_of(one) in _SCRIPTS
    )
    script = str(Path(next(files, sys.argv[0])).resolve()) if met else ""
    constants = _constants_in(script) if script else {}
    variables, seen = {}, set()
    while met:
        if (definition := met.pop()) in seen:
            continue
        seen.add(definition)
        for name, value in _variables_of(definition):
            if isinstance(value, type | FunctionType) and _home_of(value) in _SCRIPTS:
                met.append(value)
            elif not (name in constants and repr(constants[name]) == repr(value)):
                needs: list[Definition] = []
                with suppress(Exception):  # pickling runs the user's code
                    is_model = isinstance(value, torch.nn.Module | torch.optim.Optimizer)
                    if not is_model and len(_dumps(value, needs)) < _LARGEST_VARIABLE and not needs:
                        variables[name] = value
    ours = str(Path(__file__).parents[2])
    folders = [str(Path(script).parent)] * bool(script) + [str(Path(e).resolve()) for e in sys.path]
    return Case(
        script=script,
        path=[
            each
            for each in dict.fromkeys(folders)
            if each != ours and not each.startswith((sys.prefix, sys.base_prefix))
        ],
        nested=sorted({_name_of(each).partition(".")[0] for each in seen}),
        variables=_dumps(variables, []),
        subject=code,
    )
