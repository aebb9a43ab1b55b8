"""Answers the judge while the script is paused after a step."""

import json
import time
from collections.abc import Callable
from pathlib import Path

_SECONDS_BETWEEN_LOOKS = 0.005


def answer_questions(
    scratch: Path, report: Callable[[str, str], None], store_run: Callable[[int], None]
) -> None:
    """harness/workflows/check/recording.cpp asks for a plain run by its number, or for nothing."""
    file = scratch / "question.json"
    report("paused", "")
    while True:
        while not file.exists():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        run = json.loads(file.read_bytes()).get("run")
        file.unlink()
        if run is None:
            return
        report("writing", "")
        store_run(run)
        report("answered", "")
