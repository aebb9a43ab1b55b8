"""What a recording is told."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from ..trace.writer import Document, Schedule

Weighting = Literal["token", "sequence"]
#: From the module and ids [rows, n], the logits [rows, n, vocabulary].
Logits = Callable[[torch.nn.Module, torch.Tensor], torch.Tensor]
#: From logits [targets, classes] and those targets, each one's loss, or their mean. One whose
#: parameters are all keyword-only gets the variables that they name (docs/reference/commands.md).
Loss = Callable[..., torch.Tensor]


class CannotRecord(RuntimeError):
    """A trace of this trainer could not be judged fairly. The message says what to change."""


class CannotSample(CannotRecord):
    """Only a whole step could be judged fairly. The message says why."""


class NotByToken(CannotSample):
    """The model's code does not take each token alone, so only whole blocks could be judged."""


@dataclass(frozen=True)
class Options:
    folder: str | os.PathLike[str]
    steps: int
    skip: int = 0
    weighting: Weighting | None = None  # None: as it is found
    dataset: Iterable[Document] | None = None
    schedule: Schedule | None = None
    logits: Logits | None = None
    loss: Loss | None = None
    reference: torch.nn.Module | Callable[[], torch.nn.Module] | None = None
    replace: bool = False

    unattended: bool = False  # nothing about the script was declared
    watched: bool = False  # it is a real run, and no test
    #: A large step may be sampled, since the run is repeated if that turns out not to do.
    may_sample: bool = False
    by_blocks: bool = False  # an earlier run has met NotByToken
    may_go_on: bool = False  # beyond `steps`, which the user did not give
    require: Sequence[str] = ()
    accept: Sequence[str] = ()  # the causes of faults that are assumed
    strict: bool = False
    judged_meanwhile: bool = False  # the judge asks for the plain runs that it needs
    #: What it will be compared with, if not with definitions.
    against: Literal["", "base", "resume"] = ""
    material: Path | None = None  # a folder for what a case is made of; set if one is wanted
    handover: Path | None = None  # a folder for what base needs of head beside the trace

    @property
    def loss_variables(self) -> list[str]:
        parameters = inspect.signature(self.loss).parameters.values() if self.loss else ()
        named = all(each.kind is each.KEYWORD_ONLY for each in parameters)
        return [each.name for each in parameters if named]
