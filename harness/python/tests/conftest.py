import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch  # noqa: F401  before pip's pyarrow, which would load the system's older libstdc++
from commands import LOOP

ROOT = Path(__file__).resolve().parents[3]
os.environ.setdefault("TWINSTEP_PROGRAM", str(ROOT / "build" / "cpu" / "twinstep"))


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace"


@pytest.fixture
def script_environment():
    """For another Python, which is to import the package and `subjects`."""
    folders = [Path(__file__).parent, Path(__file__).parents[1]]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


@pytest.fixture
def scratch(tmp_path_factory):
    """The program's TMPDIR. Below tmp_path, a loader's sockets would have too long a path."""
    return tmp_path_factory.mktemp("tmp")


@pytest.fixture
def program(tmp_path, scratch):
    """Gives the exit code, the result and the finished process. Nothing may be left in TMPDIR."""

    def run(command, *words):
        file = tmp_path / "result.json"
        done = subprocess.run(
            [os.environ["TWINSTEP_PROGRAM"], command, "--json", file, *map(str, words)],
            env=os.environ
            | {"TMPDIR": str(scratch), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            cwd=tmp_path,
            check=False,
        )
        assert not list(scratch.iterdir())
        result = json.loads(file.read_text())
        return done.returncode, (result["scenarios"] or [result])[0], done

    return run


@pytest.fixture
def check(program):
    return partial(program, "check")


@pytest.fixture
def script(tmp_path):
    def write(code):
        (tmp_path / "train.py").write_text(LOOP + code)
        return ["--", sys.executable, "train.py"]

    return write
