"""Keeps `--timeout` from counting the recorder's own work on a step."""

import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from types import FrameType

import torch

from .script_session import Report

_SECONDS_BETWEEN_BEATS = 0.25
_PACKAGE = str(Path(__file__).parents[1])
_LIBRARIES = (
    _PACKAGE,
    str(Path(torch.__file__).parent),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<",  # frozen and generated code
)


def _call_of_user_code(innermost: FrameType) -> FrameType | None:
    """The innermost call that the recorder has made into the user's code, if there is one."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    ours = [i for i, frame in enumerate(frames) if frame.f_code.co_filename.startswith(_PACKAGE)]
    called = frames[: max(ours, default=0)]
    return next((one for one in called if not one.f_code.co_filename.startswith(_LIBRARIES)), None)


class Heartbeat:
    """Passes events on. While a step is being written it adds signs of life, except while that
    work stays in one call of the user's code: their model or loss may hang in a replay too."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._written = threading.Event()

    def __call__(self, event: str, text: str) -> None:
        self._report(event, text)
        if event in ("writing", "recorded", "measured", "answered", "error"):
            self._written.set()
        if event == "writing":
            self._written = threading.Event()
            watched = (threading.get_ident(), self._written)
            threading.Thread(target=self._beat, args=watched, daemon=True).start()

    def _beat(self, writer: int, written: threading.Event) -> None:
        call = None
        while not written.wait(_SECONDS_BETWEEN_BEATS):
            earlier, call = call, _call_of_user_code(sys._current_frames()[writer])
            if call is None or call is not earlier:
                self._report("alive", "")
