"""Records a trainer's steps, and has Twinstep judge them. See docs/reference/python.md."""

import importlib

TYPE_CHECKING = False  # as typing's, whose import would slow the `twinstep` command
if TYPE_CHECKING:
    from typing import Any

    from .callback import RecorderCallback
    from .recorder import CannotRecord, Recorder
    from .trace.writer import PlainRun, Schedule, TraceWriter
    from .verdict import ProgramError, VerdictWarning, assert_agrees, check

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

# Each is imported when it is first used. Some need PyTorch or transformers, which a JAX user may
# not have.
_MODULES = {
    "callback": ("RecorderCallback",),
    "recorder": ("CannotRecord", "Recorder"),
    "verdict": ("ProgramError", "VerdictWarning", "assert_agrees", "check"),
    "trace.writer": ("PlainRun", "Schedule", "TraceWriter"),
}


def __getattr__(name: str) -> "Any":
    if name == "__version__":
        from importlib import metadata

        if installed := next(iter(metadata.distributions(name=__name__)), None):
            return installed.version
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
