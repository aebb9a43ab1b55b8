"""A step's time, cut into stretches that each have a name."""

import time
from collections import defaultdict
from itertools import pairwise

import torch


class Timeline:
    """On a GPU the marks are events in the stream, so that nothing waits for the device."""

    def __init__(self) -> None:
        self._on_gpu = False
        self._marks: list[tuple[str, float | torch.cuda.Event]] = []
        self._unnamed: list[int] = []

    def restart(self) -> None:
        self._on_gpu, self._marks, self._unnamed = torch.cuda.is_initialized(), [], []
        self.mark("")

    def mark(self, name: str) -> None:
        """The time since the last mark goes to that name. With none, it goes to the next one that
        `name_open_stretches` gives."""
        if not name:
            self._unnamed.append(len(self._marks))
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((name, event))
        else:
            self._marks.append((name, time.perf_counter()))

    def name_open_stretches(self, name: str) -> None:
        for at in self._unnamed:
            self._marks[at] = name, self._marks[at][1]
        self._unnamed = []

    def seconds(self) -> dict[str, float]:
        """Once the device is idle."""
        totals: dict[str, float] = defaultdict(float)
        for (_, before), (name, now) in pairwise(self._marks):
            if isinstance(before, float) and isinstance(now, float):
                totals[name] += now - before
            elif not isinstance(before, float):
                totals[name] += before.elapsed_time(now) / 1000
        return totals
