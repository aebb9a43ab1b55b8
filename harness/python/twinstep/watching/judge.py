"""Talks to the program that judges a watched run: harness/workflows/watch/run_judge.cpp."""

import json
import os
import select
import shlex
import subprocess
import sys
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from ..verdict import find_program

_SECONDS_FOR_NUMBERS, _SECONDS_FOR_A_TRACE = 60, 1800


class Orders(TypedDict, total=False):
    scratch: str  # a folder for traces
    repeat: bool  # the passes of this step
    update: bool  # send the last one's elements
    judge: bool  # record the next step
    run: int  # make this plain run of the recorded step
    material: str  # a folder for what a case is made of
    rest: bool  # no step will be judged for long
    say: str
    stop: bool
    error: str


class JudgeIsGone(RuntimeError):
    pass


def request_for(folder: Path, every: int, stop: bool) -> dict[str, object]:
    """As harness/workflows/watch/watch.cpp makes it, for this process."""
    run = {"name": Path(sys.argv[0]).name, "command": shlex.join(sys.argv), "run": uuid.uuid4().hex}
    return run | {
        "out": str(folder.absolute()),
        "every": every,
        "stop": stop,
        "case": "",
        "accept": [],
    }


class Judge:
    """In a session of its own, so that it outlives a signal to the run and can end the result."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [find_program(), "--serve-watch"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            env={key: value for key, value in os.environ.items() if key != "TWINSTEP_RECORD"},
        )

    def ask(
        self, message: Mapping[str, object], store_run: Callable[[int], None] | None = None
    ) -> Orders:
        """Raises JudgeIsGone. With `store_run`, it may ask for plain runs first."""
        seconds = _SECONDS_FOR_NUMBERS if store_run is None else _SECONDS_FOR_A_TRACE
        orders = self._exchange(message, seconds)
        while store_run is not None and "run" in orders:
            store_run(orders["run"])
            orders = self._exchange({}, seconds)
        return orders

    def _exchange(self, message: Mapping[str, object], seconds: float) -> Orders:
        questions, answers = self._process.stdin, self._process.stdout
        assert questions is not None and answers is not None
        if self._process.poll() is not None:  # a script may have let SIGPIPE be fatal
            raise JudgeIsGone("its judge has died")
        questions.write(json.dumps(message).encode() + b"\n")
        questions.flush()
        waiting = select.poll()
        waiting.register(answers, select.POLLIN)
        if not waiting.poll(1000 * seconds):
            self._process.kill()
            raise JudgeIsGone("its judge does not answer")
        orders: Orders = json.loads(answers.readline() or '{"error": "its judge has died"}')
        if "error" in orders:
            raise JudgeIsGone(orders["error"])
        return orders

    def close(self, reason: str = "") -> None:
        """Returns once the result is whole. The judge may still be making a case."""
        with suppress(JudgeIsGone, OSError):
            self._exchange({"kind": "end", "reason": reason}, _SECONDS_FOR_NUMBERS)
        with suppress(subprocess.TimeoutExpired, OSError):
            self._process.communicate(timeout=1)
