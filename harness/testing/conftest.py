"""What the tests against outside libraries share."""

import json
import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ.setdefault("TWINSTEP_PROGRAM", str(ROOT / "build" / "cpu" / "twinstep"))


@pytest.fixture
def twinstep(tmp_path: Path) -> Callable[..., Any]:
    """Runs the program, after the words of a launcher if any, and returns its one result."""

    def run(*arguments: object, launcher: Sequence[object] = (), codes=(0, 1)) -> Any:
        result = tmp_path / "result.json"
        result.unlink(missing_ok=True)
        words = [*launcher, PROGRAM, *arguments, "--json", result]
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
        assert done.returncode in codes, done.stdout + done.stderr
        return json.loads(result.read_text())["scenarios"][0]

    return run
