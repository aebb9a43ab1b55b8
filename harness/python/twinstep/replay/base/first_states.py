"""Base starts from the random states that head started from, so a script that forgets to seed a
generator still draws the same data in every run. One that seeds them overwrites these."""

import multiprocessing
import os
import pickle
from contextlib import suppress
from pathlib import Path

from ...support.generators import GeneratorStates


def _file(handover: Path) -> Path:
    """This rank's. There is no process group yet, and `spawn` numbers its processes from 1."""
    kind, _, number = multiprocessing.current_process().name.partition("-")
    spawned = int(number) - 1 if kind == "SpawnProcess" and number.isdigit() else 0
    return handover / f"generators-{os.environ.get('RANK', spawned)}.pickle"


class FirstStates:
    """Make it before the script runs, and `keep` them once this process is known to train."""

    def __init__(self, handover: Path) -> None:
        self._file, self._states = _file(handover), GeneratorStates.now()

    def keep(self) -> None:
        with suppress(FileExistsError), self._file.open("xb") as file:
            pickle.dump(self._states, file)


def take_first_states(handover: Path) -> None:
    with suppress(FileNotFoundError):  # head has no such rank
        pickle.loads(_file(handover).read_bytes()).restore()
