"""Records a trainer's steps, and has Twinstep judge them. See docs/recorder.md."""

import contextlib
import importlib.metadata
from typing import TYPE_CHECKING, Any

from .verdict import ProgramError, VerdictWarning, assert_agrees, check
from .writer import PlainRun, Schedule, TraceWriter

if TYPE_CHECKING:
    from .callback import RecorderCallback
    from .recorder import CannotRecord, Recorder

__all__ = [
    "CannotRecord",
    "PlainRun",
    "ProgramError",
    "Recorder",
    "RecorderCallback",
    "Schedule",
    "TraceWriter",
    "VerdictWarning",
    "assert_agrees",
    "check",
]

# These need PyTorch or transformers, which a JAX user may not have.
_MODULES = {"CannotRecord": "recorder", "Recorder": "recorder", "RecorderCallback": "callback"}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # not installed by pip
            return importlib.metadata.version(__name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
