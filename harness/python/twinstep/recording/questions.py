"""Answers the judge while the script is paused after a step."""

import json
import time
from collections.abc import Callable
from pathlib import Path

_SECONDS_BETWEEN_LOOKS = 0.005


def answer_questions(
    scratch: Path, report: Callable[[str, str], None], store_run: Callable[[int], None]
) -> bool:
    """harness/workflows/check/recording.cpp asks for a plain run by its number, or says whether to
    stop. Returns that."""
    file = scratch / "question.json"
    report("paused", "")
    while True:
        while not file.exists():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        question = json.loads(file.read_bytes())
        file.unlink()
        if "run" not in question:
            return bool(question["stop"])
        report("writing", "")
        store_run(question["run"])
        report("answered", "")
