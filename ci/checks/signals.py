"""Usage: ci/checks/signals.py PROGRAM [COUNT] [SEED]

Sends `train` random signals, at random moments from its start on, and checks what each must leave.
The run must then end on the weights of an unbroken one.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

EVERY = 5  # steps between checkpoints
SCENARIO = f"""
precision = "fp16"
threads = 1
checkpoint.every = {EVERY}
data = {{ limit = 23, shuffle = true }}
batch = {{ documents = 5, micro_batch_tokens = 48 }}
zero = {{ ranks = 2, stage = 2, offload = true }}
"""
SECONDS_TO_WAIT = 120


def require(holds: object, what: str) -> None:
    if not holds:
        raise SystemExit(f"signals: {what}")


class Run:
    def __init__(self, program: str, folder: Path, name: str) -> None:
        self.out, self.json = folder / name, folder / f"{name}.json"
        scenario = str(folder / "s.toml")
        self._words = [program, "train", scenario, f"--out={self.out}", f"--json={self.json}"]

    def start(self, steps: int) -> "subprocess.Popen[bytes]":
        words = [*self._words, "--peak-tflops=1", f"--set=steps={steps}"]
        return subprocess.Popen(
            words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True
        )

    def result(self) -> Any:
        """Nothing if the file holds no pass."""
        try:
            result = json.loads(self.json.read_text() or "{}")
        except FileNotFoundError:  # a starting program removes it at any moment
            return None
        return result["scenarios"][0] if result.get("verdict") == "pass" else None

    def log(self) -> list[Any]:
        file = self.out / "log.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [(line["step"], line["loss"]) for line in map(json.loads, lines)]

    def log_size(self) -> int:
        file = self.out / "log.jsonl"
        return file.stat().st_size if file.exists() else 0

    def saved(self) -> int:
        return max((int(each.name[-10:]) for each in self.out.glob("checkpoint-*[0-9]")), default=0)


def ranks_of(parent: int) -> list[int]:
    return list(map(int, Path(f"/proc/{parent}/task/{parent}/children").read_text().split()))


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_until(condition: Any, what: str) -> None:
    deadline = time.monotonic() + SECONDS_TO_WAIT
    while not condition():
        require(time.monotonic() < deadline, f"waited in vain until {what}")
        time.sleep(0.002)


def interrupt(run: Run, dice: random.Random) -> str:
    """Returns what was sent, and how the program ended."""
    sent = dice.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
    target = dice.choice(["parent", "rank", "group"])
    starting = dice.random() < 0.3
    saved, size = run.saved(), run.log_size()
    process = run.start(10**6)
    try:
        # Until the system has loaded the program, no code of it runs.
        wait_until(lambda: not run.result(), "the earlier pass was gone")
        if not starting:
            wait_until(lambda: run.log_size() > size, "a step was logged")
        time.sleep(dice.uniform(0, 1.5 if starting else 0.2))
        if target == "rank":
            wait_until(lambda: ranks_of(process.pid), "a rank had started")
        ranks = ranks_of(process.pid)
        ids = {"parent": [process.pid], "group": [-process.pid], "rank": ranks}
        os.kill(dice.choice(ids[target]), sent)
        errors = process.communicate(timeout=SECONDS_TO_WAIT)[1].decode()
    finally:
        process.kill()
    wait_until(lambda: not any(map(is_running, ranks)), "the ranks had ended")

    code, steps = process.returncode, len(run.log())
    case = f"{sent.name} to the {target}: exit {code}"
    require(run.saved() >= max(saved, steps - EVERY), f"{case}, and a checkpoint was lost")
    require(bool(run.result()) == (code == 0), f"{case}, and --json says otherwise")
    if sent == signal.SIGKILL:
        require(code == (4 if target == "rank" else -sent), f"{case}\n{errors}")
    elif code == 0:
        require(run.saved() == steps, f"{case}, with unsaved steps")
    else:  # only while it reads its input, when nothing is there to lose
        require(code == -sent and not ranks and run.log_size() == size, f"{case}\n{errors}")
    return case


def main(program: str, count: str = "200", seed: str = "1") -> None:
    dice = random.Random(int(seed))
    # A shell's background job ignores SIGINT, and `train` would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "s.toml").write_text(SCENARIO)
        runs = [Run(program, Path(scratch), name) for name in ("broken", "unbroken")]
        cases = Counter(interrupt(runs[0], dice) for _ in range(int(count)))
        steps = len(runs[0].log()) + 3
        for run in runs:
            process = run.start(steps)
            errors = process.communicate()[1].decode()
            require(process.returncode == 0, errors)
        hashes = {run.result()["weights_sha256"] for run in runs}
        require(len(hashes) == 1 and runs[0].log() == runs[1].log(), "the two runs differ")
    for case, times in sorted(cases.items()):
        print(f"{times:4} {case}")
    print(f"signals: after {count} signals and {steps} steps, the weights of an unbroken run")


if __name__ == "__main__":
    main(*sys.argv[1:])
