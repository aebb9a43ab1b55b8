"""Usage: watch_cost.py SCRIPT.py [ARGUMENT]... See ci/measure/watch-cost."""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from check_cost import memory_of


def cost_of(prefix):
    root = psutil.Popen([*prefix, sys.executable, *sys.argv[1:]])
    seconds, memories = {}, []
    while root.poll() is None:
        memories.append(memory_of(root, seconds) / 1e9)
        time.sleep(0.1)
    if root.returncode:
        sys.exit(f"exit {root.returncode}")
    return sum(seconds.values()), max(memories), statistics.median(memories)


def main():
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        watching = [os.environ["TWINSTEP_PROGRAM"], "watch", "--out", folder, "--"]
        costs = zip(*pool.map(cost_of, ([], watching)), strict=True)
    names = ("processor seconds", "peak GB", "median GB")
    for name, (alone, watched) in zip(names, costs, strict=True):
        print(f"{name}: {alone:.2f} alone, {watched:.2f} watched, {watched / alone:.3f} times")


if __name__ == "__main__":
    main()
