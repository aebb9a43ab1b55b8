"""Usage: check_cost.py ROUNDS SCRIPT.py [ARGUMENT]... See ci/measure/check-cost."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

STEPS = 3
# Runs the script, and adds a byte to a file before each update.
MARKING = """import os, runpy, sys
from torch.optim.optimizer import register_optimizer_step_pre_hook
marks, sys.argv = open(int(sys.argv[1]), "wb", 0), sys.argv[2:]
register_optimizer_step_pre_hook(lambda *_: marks.write(b".") and None)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")"""


class Cost(NamedTuple):
    step: float  # processor seconds of all processes, from the second update to the third
    command: float  # the same, from start to end
    memory: float  # bytes at the peak: all processes' own, and the most that one has mapped


def memory_of(root, seconds):
    """Of it and its descendants. Notes each one's processor time in `seconds`."""
    memories = []
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):
            seconds[process] = sum(process.cpu_times()[:2])
            memories.append(process.memory_info())
    own = sum(each.rss - each.shared for each in memories)
    return own + max((each.shared for each in memories), default=0)


def cost_of(prefix, script):
    with tempfile.TemporaryFile() as marks:
        command = [*prefix, sys.executable, "-c", MARKING, "0", *script]
        root = psutil.Popen(command, stdin=marks, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        seconds, at_updates, peak = {}, [], 0
        while root.poll() is None:
            peak = max(peak, memory_of(root, seconds))
            at_updates += [sum(seconds.values())] * (
                os.fstat(marks.fileno()).st_size - len(at_updates)
            )
            time.sleep(0.02)
    answer = root.stdout.read().decode().partition("\n")[0]
    if root.returncode or len(at_updates) != STEPS:
        sys.exit(f"exit {root.returncode} after {len(at_updates)} updates, of {STEPS}: {answer}")
    return Cost(at_updates[2] - at_updates[1], sum(seconds.values()), peak)


def main():
    rounds, script = int(sys.argv[1]), [str(Path(sys.argv[2]).absolute()), *sys.argv[3:]]
    checking = [os.environ["TWINSTEP_PROGRAM"], "check", "--"]
    pairs = [(cost_of([], script), cost_of(checking, script)) for _ in range(rounds)]
    for name, unit, size in (("step", "s", 1), ("command", "s", 1), ("memory", "GB", 1e9)):
        plain, checked = (
            [getattr(each, name) / size for each in side] for side in zip(*pairs, strict=True)
        )
        ratios = [a / b for a, b in zip(checked, plain, strict=True)]
        print(
            f"{name:8} {statistics.median(plain):6.2f} {unit} alone, "
            f"{statistics.median(checked):6.2f} {unit} checked: {statistics.median(ratios):.2f} "
            f"times [{min(ratios):.2f}, {max(ratios):.2f}]"
        )


if __name__ == "__main__":
    main()
