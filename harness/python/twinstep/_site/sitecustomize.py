"""Python imports this at its start, in each process of `twinstep check -- COMMAND`.

It attaches the recorder once PyTorch has been imported, and until then must run on any Python 3.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
_GIVEN = json.loads(os.environ.get("TWINSTEP_RECORD", "null"))
_REPORTED: "set[str]" = set()


def _report(event: str, text: str = "") -> None:
    if event in ("python", "torch", "backward", "update") and event in _REPORTED:
        return
    _REPORTED.add(event)
    with Path(_GIVEN["scratch"], "events.jsonl").open("a") as events:
        events.write(
            json.dumps({"event": event, "text": text.encode(errors="replace").decode()}) + "\n"
        )


def _load(spec: Any) -> Any:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _attach() -> None:
    _report("torch")
    try:
        if "twinstep" not in sys.modules:
            _load(importlib.util.spec_from_file_location("twinstep", _HERE.parent / "__init__.py"))
        importlib.import_module("twinstep.attach").attach(_GIVEN, _report)
    except Exception as error:
        _report("error", f"the recorder cannot attach to {sys.executable} ({error!r})")


class _AfterTorch:
    """Finds no module itself. It makes the loader of `torch` attach when it has finished."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        spec: Any = next((each for each in others if each is not None), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_attach(module: Any) -> None:
            execute(module)
            sys.meta_path.remove(self)
            _attach()

        spec.loader.exec_module = execute_and_attach
        return spec


sys.path[:] = [each for each in sys.path if Path(each).resolve() != _HERE]
if _GIVEN is not None:
    _report("python")
    sys.meta_path.insert(0, _AfterTorch())
# This file hides the environment's own.
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _hidden is not None:
    _load(_hidden)
