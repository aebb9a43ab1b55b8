"""What a report knows of a result. Text in here is printable, but not escaped for any format."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

VERDICTS = ("fail", "error", "incomplete", "pass", "skipped")  # the most serious first
STAGES = ("start", "data", "loss", "gradient", "grad_norm", "update", "counters", "state")

Losses = Sequence[float | None]  # from step 1; None where a step had no loss


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% interval. An end that is not known is 0 or infinity."""

    value: float
    low: float
    high: float

    @property
    def bounded(self) -> bool:
        return self.low > 0 and self.high < math.inf

    def overlaps(self, other: "Interval") -> bool:
        return self.low <= other.high and other.low <= self.high


@dataclass(frozen=True, slots=True)
class Comparison:
    step: int
    stage: str
    tensor: str
    quantity: str
    error: float
    allowed: float
    size: float | None
    hint: str
    module: str | None = None  # the model itself is ""
    direction: str = ""
    tokens: str = ""
    next: str = ""
    cause: str = ""
    where: str = ""

    @property
    def relative_error(self) -> float | None:
        return self.error / self.size if self.size and self.error < math.inf else None

    @property
    def ratio(self) -> float:
        """Error over allowance: above 1 is a failure."""
        if self.error == 0:
            return 0
        return self.error / self.allowed if self.allowed > 0 and self.error < math.inf else math.inf


@dataclass(frozen=True)
class Step:
    number: int
    loss: float | None
    needed_flops: int | None  # since step 1
    comparisons: Sequence[Comparison]


@dataclass(frozen=True)
class Speed:
    speedup: Interval | None  # over the reference
    tokens_per_second: float | None
    ceiling_fraction: float | None
    rate: Interval | None = None  # a script's tokens a second, or else its steps


@dataclass(frozen=True)
class Trainer:
    """One of those that `bench` timed."""

    name: str
    kind: str  # reference, ladder, versus or peer
    speed: Speed
    against_scenario: Interval | None
    losses: Losses


@dataclass(frozen=True)
class Memory:
    state_bytes_per_rank: Sequence[float]
    predicted_bytes_by_stage: Sequence[float]
    zero_stage: int | None


@dataclass(frozen=True)
class Packs:
    capacity: float
    tokens: Sequence[float]
    padding: Sequence[float]


@dataclass(frozen=True)
class Bug:
    trigger: str
    source: str
    fixed_verdict: str
    fixed_divergence: Comparison | None
    fixed_losses: Losses
    broken_losses: Losses
    loss_gap: float | None
    verdict_without_trigger: str
    seeds: int | None
    caught: int | None


@dataclass(frozen=True)
class GateChange:
    name: str
    base: float | None
    head: float | None


@dataclass(frozen=True)
class GatedScript:
    side: str
    command: str
    ranks: int | None
    step_seconds: float | None
    tokens_per_second: float | None
    needed_flops_per_second: float | None
    utilisation: float | None
    peak_resident_bytes: float | None
    peak_gpu_bytes: float | None


@dataclass(frozen=True)
class Gate:
    answer: str
    time_ratio: Interval | None  # head over base
    max_slowdown: float | None
    changes: Sequence[GateChange]
    scripts: Sequence[GatedScript] = ()  # base and head, where they were judged
    # Seconds a step, the largest change first.
    phases: Sequence[GateChange] = ()
    modules: Sequence[GateChange] = ()


@dataclass(frozen=True)
class Incident:
    step: int
    cause: str
    message: str
    where: str


@dataclass(frozen=True)
class Watch:
    """A run over time. Each point has the largest values of `steps_per_point` steps."""

    steps: Sequence[float]
    steps_per_point: int
    values: Mapping[str, Sequence[float | None]]
    judged: Mapping[int, str]  # verdicts, by step
    incidents: Sequence[Incident]


@dataclass(frozen=True)
class SweepTally:
    precision: str
    scenarios: int | None
    failed: int | None
    comparisons: int | None
    comparisons_not_checked: int | None
    worst_ratio: float | None


@dataclass(frozen=True, eq=False)
class Origin:
    """Where, when and from what code a result came."""

    file: str
    command: str
    version: str
    commit: str
    base: str  # what a gate compared with
    time: datetime | None
    libraries: Mapping[str, str]
    machine: Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Scenario:
    origin: Origin
    kind: str  # the command that made it: run, check, watch, train, bench, repro, sweep or gate
    name: str
    setup: str
    description: str
    command: str
    settings: Mapping[str, str]  # by dotted key

    verdict: str
    reason: str
    divergence: Comparison | None
    not_checked: Sequence[str]
    notices: Sequence[str]
    warnings: Sequence[str]

    tested: Mapping[str, str]  # a recorded trainer's model, data, versions and commit
    counts: Mapping[str, str]
    data: Mapping[str, str]
    execution: Mapping[str, str]
    needed_flops: int | None
    steps: Sequence[Step]
    reference_losses: Losses

    speed: Speed
    trainers: Sequence[Trainer]
    matmul_ceiling: float | None
    phase_seconds: Mapping[str, float]
    operation_seconds: Mapping[str, float]
    memory: Memory
    packs: Packs | None
    bug: Bug | None
    gate: Gate | None
    watch: Watch | None

    @property
    def failed(self) -> bool:
        return self.verdict in ("fail", "error", "incomplete")

    @property
    def commit(self) -> str:
        """Of the code that was tested: the user's script, or else Twinstep's own trainer."""
        return self.tested.get("commit", "") if self.tested else self.origin.commit

    @cached_property
    def comparisons(self) -> Sequence[Comparison]:
        """With the divergence, which no step holds if it was the timed run that differed."""
        every = [comparison for step in self.steps for comparison in step.comparisons]
        if self.divergence and self.divergence.stage != "crash":
            every.append(self.divergence)
        return every

    @cached_property
    def closest(self) -> Comparison | None:
        """The divergence, or else what came nearest to its allowance."""
        if self.divergence:
            return None if self.divergence.stage == "crash" else self.divergence
        return max(self.comparisons, key=lambda each: each.ratio, default=None)


@dataclass(frozen=True, eq=False)
class Result:
    origin: Origin
    verdict: str
    reason: str
    summary: str  # what was compared, against what, and how finely
    scenarios: Sequence[Scenario]
    sweep: Sequence[SweepTally]
