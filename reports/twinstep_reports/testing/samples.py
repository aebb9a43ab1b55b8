"""Small results in the program's format, for the cases that a real run does not give on demand."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Json = dict[str, Any]

MACHINE = {
    "processor": "Sample CPU",
    "cores": 2,
    "memory_bytes": 16 * 2**30,
    "system": "Linux 6.1.0 x86_64",
}
# Markup, mathtext, a prefix that hides a legend's entry, control and non-Latin characters.
HOSTILE = "_$\\frac$ <img src=x onerror=\"document.title='run'\"> ]]>&amp;{{7*7}} \x07\x00模型"
HOSTILE_SHOWN = HOSTILE.replace("\x07", r"\x07").replace("\x00", r"\x00")


def comparison(stage: str, tensor: str | None, error: object, allowed: object = 1.0) -> Json:
    where = {"stage": stage, "tensor": tensor, "quantity": "values"}
    return {**where, "error": error, "allowed": allowed, "size": 5.0}


def step(number: int, *comparisons: Json, loss: object = 5.0) -> Json:
    totals = {"flops": {"needed": str(1000 * number)}}
    return {"step": number, "loss": loss, "totals": totals, "comparisons": list(comparisons)}


def speed(speedup: float, low: float | None, high: float | None) -> Json:
    return {"speedup": speedup, "low": low, "high": high, "tokens_per_second": 2400}


def passing(name: str = "llama", closest: float = 0.25, **fields: object) -> Json:
    return {
        "name": name,
        "verdict": "pass",
        "command": f"twinstep run {name}.toml",
        "counts": {"steps": 2, "documents": 8, "tokens": 512, "targets": 200},
        "flops": {"needed": "2000"},
        "memory": {"state_bytes_per_rank": [600, 500]},
        "execution": {"device": "cpu", "threads_per_rank": 1},
        "speed": speed(4.0, 3.8, 4.2),
        "reference": {"losses": [5.0, 5.0]},
        "scenario": {"precision": "fp32", "zero": {"ranks": 2, "stage": 1}},
        "steps": [
            step(1, comparison("data", None, 0, 0), comparison("gradient", "head", closest / 2)),
            step(2, comparison("data", None, 0, 0), comparison("update", "norm", closest)),
        ],
        **fields,
    }


def failing(name: str = "llama", error: float = 500, **fields: object) -> Json:
    """It stops at its first step, and so has no speed, memory or threads."""
    wrong = comparison("gradient", "head", error)
    whole = passing(name)
    return {
        **{key: whole[key] for key in ("name", "command", "scenario")},
        "verdict": "fail",
        "first_divergence": {"step": 1, **wrong, "hint": "4.000 times too large"},
        "counts": {"steps": 1, "documents": 4, "tokens": 256, "targets": 100},
        "flops": {"needed": "1000"},
        "steps": [step(1, comparison("loss", None, 0.1), wrong)],
        **fields,
    }


def result(*scenarios: Json, day: int = 1, **fields: object) -> Json:
    return {
        "format": "twinstep-result/1",
        "verdict": "fail" if any(each["verdict"] == "fail" for each in scenarios) else "pass",
        "scenarios": list(scenarios),
        "commit": f"commit{day}",
        "time": f"2030-01-{day:02}T12:00:00Z",
        "libraries": {"libtorch": "2.14"},
        "machine": MACHINE,
        **fields,
    }


def everything_named(text: str) -> list[Json]:
    """Results that fill every section, with `text` wherever a user's words can go."""
    wrong = comparison("gradient", text, 500)
    trainer = {"name": text, "kind": "peer", "ceiling_fraction": 0.5, **speed(2, 1, 3)}
    gate = {"answer": "slower", "time_ratio": 1.2, "low": 1.1, "high": 1.3, "max_slowdown": 0.05}
    timed = passing(
        text,
        setup=text,
        command=text,
        notices=[text],
        not_checked=[text],
        bench={"trainers": [trainer], "phase_seconds": {text: 0.1}},
        packs={"capacity": 64, "tokens": [60, 30], "padding": [0, 10]},
        gate={**gate, "changes": [{"name": text, "base": 1, "head": 2}]},
    )
    broken = failing(text, first_divergence={"step": 1, **wrong, "hint": text}, reason=text)
    bug = failing(
        text,
        scenario={"description": text},
        bug={"trigger": text, "source": "javascript:document.title='run'"},
        repro={"fixed_verdict": text, "fixed_losses": [5, 4], "broken_losses": [5, "nan"]},
    )
    origin = {"command": text, "machine": {"processor": text}, "libraries": {text: text}}
    return [
        result(timed, day=1) | origin | {"commit": text},
        result(timed, broken, bug, day=2) | origin,
    ]


def save(folder: Path, documents: Sequence[object]) -> list[Path]:
    paths = [folder / f"result{index + 1}.json" for index in range(len(documents))]
    for path, document in zip(paths, documents, strict=True):
        path.write_text(json.dumps(document))
    return paths
