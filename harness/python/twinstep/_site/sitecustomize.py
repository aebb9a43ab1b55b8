"""Python imports this at its start, in each process of a checked or watched command.

It attaches the recorder once PyTorch has been imported, and until then must run on any Python 3.
"""

import importlib.machinery
import importlib.util
import json
import mmap
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, TracebackType

_HERE = Path(__file__).resolve().parent
_GIVEN = json.loads(os.environ.get("TWINSTEP_RECORD", "null"))
_ONCE = float("inf")
_SECONDS_BETWEEN = dict.fromkeys(("python", "torch", "backward", "update"), _ONCE)
_SECONDS_BETWEEN["alive"] = 0.25
_REPORTED: "dict[str, float]" = {}


def _report(event: str, text: str = "") -> None:
    now = time.monotonic()
    if event in _REPORTED and now - _REPORTED[event] < _SECONDS_BETWEEN.get(event, 0):
        return
    _REPORTED[event] = now
    line = json.dumps({"event": event, "text": text.encode(errors="replace").decode()})
    try:
        with Path(_GIVEN["scratch"], "events.jsonl").open("a") as events:
            events.write(line + "\n")
    except OSError as error:  # the script would train on, and nobody would judge or end it
        print(f"twinstep: the recorder cannot report: {error}", file=sys.stderr)
        os._exit(4)


def _require_protection() -> None:
    """srun, ssh and the like have a daemon start the script, outside the tracer's reach."""
    if _GIVEN["protected"] and "TracerPid:\t0\n" in Path("/proc/self/status").read_text():
        _report(
            "error",
            "the script was started by another service, such as srun, and your files cannot be "
            "protected from it there; start `check` through that service, or give --keep-files",
        )
        os._exit(4)


def _report_exception(
    kind: "type[BaseException]", error: BaseException, trace: "TracebackType | None"
) -> None:
    _show_exception(kind, error, trace)
    frames = traceback.extract_tb(trace)[-1:]
    place = "".join(f" at {Path(each.filename).name}:{each.lineno}" for each in frames)
    message = str(error).strip().partition("\n")[0][:300]
    _report("exception", f"{kind.__name__}{place}: {message}")


def _load(spec: "ModuleSpec | None") -> ModuleType:
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _attaching() -> ModuleType:
    if "twinstep" not in sys.modules:
        _load(importlib.util.spec_from_file_location("twinstep", _HERE.parent / "__init__.py"))
    return importlib.import_module("twinstep.attach")


def _attach(_torch: ModuleType) -> None:
    import ctypes  # as PyTorch has; another Python may lack it

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_MARK))  # it must outlast Python's own clean-up
    _report("torch")
    try:
        _attaching().attach(_GIVEN, _report)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        _report("error", f"the recorder cannot attach to {sys.executable} ({cause})")


def _watch(_torch: ModuleType) -> None:
    try:
        _attaching().watch(_GIVEN["watch"])
    except Exception as error:
        print(f"twinstep: {sys.executable} is not watched: {error!r}", file=sys.stderr)


class _AfterImport:
    """Finds no module itself. It makes the loader of each that it is given call an action."""

    def __init__(self, actions: "dict[str, Callable[[ModuleType], None]]") -> None:
        self._actions = actions

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in self._actions:
            return None
        others = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        spec = next((each for each in others if each is not None), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ in self._actions:
                self._actions.pop(module.__name__)(module)

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


sys.path[:] = [each for each in sys.path if Path(each).resolve() != _HERE]
if _GIVEN is not None and "watch" in _GIVEN:
    sys.meta_path.insert(0, _AfterImport({"torch": _watch}))
elif _GIVEN is not None:
    _require_protection()
    _report("python")
    _show_exception, sys.excepthook = sys.excepthook, _report_exception
    _trackers = _load(
        importlib.util.spec_from_file_location("_twinstep_trackers", _HERE / "_trackers.py")
    )
    _actions = _trackers.take_offline(Path(_GIVEN["scratch"]), insist=_GIVEN["protected"])
    sys.meta_path.insert(0, _AfterImport({"torch": _attach, **_actions}))
# The program looks for this in the memory of each process that has PyTorch.
with Path(__file__).open("rb") as _file:
    _MARK = mmap.mmap(_file.fileno(), 0, access=mmap.ACCESS_READ)
# This file hides the environment's own.
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _hidden is not None:
    _load(_hidden)
