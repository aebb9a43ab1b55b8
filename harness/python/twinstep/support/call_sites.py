"""Where in the user's code something is called from."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from types import FrameType

import torch
from torch.nn.modules.lazy import LazyModuleMixin

_NOT_THE_USERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_WRAPPERS = ("accelerate", "deepspeed", "lightning", "pytorch_lightning", "contextlib")


def _callers() -> Iterator[FrameType]:
    """From the innermost, without PyTorch's and ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            yield frame
        frame = frame.f_back


def call_site(depth: int | None = None) -> str:
    """The same for each turn of a loop, and on every rank."""
    frames = islice(_callers(), depth)
    return " ".join(f"{Path(each.f_code.co_filename).name}:{each.f_lineno}" for each in frames)


def line_of_code() -> str:
    """Of the innermost caller that does more than hand the call on, as FILE:LINE."""
    for frame in _callers():
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _WRAPPERS:
            return _place(frame.f_code.co_filename, frame.f_lineno)
    return ""


def definition_of(module: torch.nn.Module) -> str:
    return line_of(module.forward)


def line_of(function: Callable[..., object]) -> str:
    """Its first, as FILE:LINE."""
    function = inspect.unwrap(function)
    code = getattr(getattr(function, "func", function), "__code__", None)
    return "" if code is None else _place(code.co_filename, code.co_firstlineno)


def _place(file: str, line: int) -> str:
    """A library's file from its package on, and the user's from the working folder."""
    short = file.rpartition("-packages/")[2]
    return f"{short.removeprefix(f'{Path.cwd()}/')}:{line}"


def variables_of_callers() -> Iterator[tuple[str, object]]:
    """From the outermost."""
    for frame in reversed(list(_callers())):
        yield from list(frame.f_locals.items())


def is_initialising() -> bool:
    """Whether weights are being given their first values."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals is not vars(torch.nn.init):
        is_constructor = frame.f_code.co_name == "__init__"
        if is_constructor and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            break
        frame = frame.f_back
    return frame is not None


def is_making_lazy_weights() -> bool:
    making = LazyModuleMixin._infer_parameters.__code__
    return any(frame.f_code is making for frame, _ in traceback.walk_stack(sys._getframe()))


def variables_named(names: Sequence[str]) -> dict[str, object]:
    """Of the innermost callers that have them."""
    found: dict[str, object] = {}
    for frame in _callers() if names else ():
        found = {name: frame.f_locals[name] for name in names if name in frame.f_locals} | found
    return found
