"""Usage: measure_slowdowns.py SEED COUNT. See ci/measure/slowdowns."""

import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from commands import HERE

BASE = shlex.join([sys.executable, str(HERE / "timed_script.py"), "width=96"])
PHASES = {"loader": "data", "optimizer": "update"}


def result_of(*words):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "result.json")
        program = [os.environ["TWINSTEP_PROGRAM"], words[0], "--json", file]
        subprocess.run([*program, *words[1:]], capture_output=True)
        return json.loads(file.read_text())["scenarios"][0]


def is_placed(slow, delay):
    commands = ("--base-command", BASE, "--head-command", f"{BASE} slow={slow} delay={delay}")
    gate = result_of("gate", "--judge", "--steps", "1", *commands)["gate"]
    changes = gate.get("time_changes", {})
    phase, module = (
        next(iter(changes.get(kind, ())), {}).get("name") for kind in ("phases", "modules")
    )
    path, _, direction = slow.partition(":")
    print(slow, gate["answer"], f"{gate['time_ratio']:.2f}", phase, module, flush=True)
    if slow in PHASES:
        return phase == PHASES[slow]
    return (phase, module) == (direction or "forward", path)


def main():
    seed, count = map(int, sys.argv[1:])
    chance = random.Random(seed)
    step = result_of("bench", "--", *shlex.split(BASE))["speed"]["step_seconds"]
    placed = 0
    for number in range(count):
        module = f"blocks.{chance.randrange(3)}.{chance.choice(['qkv', 'out', 'mlp.0', 'mlp.2'])}"
        slow = ("loader", module + chance.choice(["", ":backward"]), "optimizer")[number % 3]
        placed += is_placed(slow, step * chance.uniform(0.2, 0.5))
    print(f"{placed} of {count} are placed")


if __name__ == "__main__":
    main()
