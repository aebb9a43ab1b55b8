"""Laws and warnings, as the judge reads them. harness/spec/cause.h has the codes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Law:
    """harness/spec/module_evidence.h explains the fields."""

    cause: str
    stage: Literal["loss", "gradient", "state"]
    quantity: str
    hint: str
    error: float
    noise: float = 0
    size: float = 0
    module: str | None = None
    direction: Literal["forward", "backward"] = "forward"
    tensor: str = ""
    site: str = ""
    example: int | None = None


class Mistake(NamedTuple):
    """Something legal that is almost never meant."""

    cause: str
    message: str
    tensor: str = ""
