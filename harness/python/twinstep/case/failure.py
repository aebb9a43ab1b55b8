"""What the judge says of a failure, and a case that may show it."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from .programs import Case


@dataclass(frozen=True)
class Failure:
    description: str
    cause: str | None
    module: str | None
    direction: str | None
    allowed: float  # these two are relative to the true value's size
    error: float
    #: A few elements of a tensor that is wrong, with `expected` and `actual` in fp64.
    excerpt: Case | None

    @staticmethod
    def read(file: Path) -> "Failure":
        """harness/workflows/check/case_writer.cpp writes it."""
        found = json.loads(file.read_bytes())
        excerpt = found["excerpt"] and Case(**found["excerpt"])
        for key in ("expected", "actual") if excerpt else ():
            values = [float(each) for each in getattr(excerpt, key)]
            setattr(excerpt, key, torch.tensor(values, dtype=torch.float64))
        place = [
            f"{key} {found[key]}" for key in ("stage", "module", "tensor", "cause") if found[key]
        ]
        lines = [f"Step {found['step']}, {', '.join(place)}.", found["hint"], found["where"]]
        size = found["size"] or found["error"]
        shares = (found["allowed"] / size, min(found["error"] / size, 1))
        where = (found[key] for key in ("cause", "module", "direction"))
        return Failure("\n".join(filter(None, lines)), *where, *shares, excerpt)  # type: ignore[call-arg]


@dataclass(frozen=True)
class Draft:
    program: Callable[..., tuple[torch.Tensor, ...]]
    code: Case | None  # for programs.load
    case: Case


def distance(found: torch.Tensor, truth: torch.Tensor) -> float:
    return float((found.double() - truth).norm())


def allowance(failure: Failure, truth: torch.Tensor, noise: float = 0) -> float:
    """Midway between the judge's and its error, so that a mended fault has room."""
    share = max(math.sqrt(failure.allowed * failure.error), failure.error / 100)
    return max(share * float(truth.double().norm()), 4 * noise, 1e-300)
