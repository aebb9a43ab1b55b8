"""Decides which results may be compared: those of one workload on one machine."""

from collections.abc import Hashable, Mapping
from pathlib import PurePosixPath

from .results import Origin, Scenario
from .wording import some_of

Traits = Mapping[str, str]

_NO_EFFECT_ON_WORK = (
    "description",
    "expect.",
    "checkpoint.keep",
    "zero.stall_seconds",
    "zero.timeout_seconds",
)
# Stored whole, although each checkout may lie in another folder.
_PATHS = ("model.path", "data.path", "data.tokenizer")


def machine_of(origin: Origin) -> Traits:
    """Without what varies among the runners of one kind: the kernel's release, a few megabytes."""
    if not origin.machine:
        return {"machine": f"not recorded in {origin.file}"}
    machine = dict(origin.machine)
    if machine.get("memory_bytes", "").isdecimal():
        machine["memory"] = f"{(int(machine.pop('memory_bytes')) + 2**29) // 2**30} GiB"
    if len(words := machine.get("system", "").split()) == 3:
        machine["system"] = f"{words[0]} {words[2]}"
    return machine


def machine_key(origin: Origin) -> Hashable:
    return frozenset(machine_of(origin).items())


def describe_machine(origin: Origin) -> str:
    machine = machine_of(origin)
    cores = machine.get("cores")
    parts = (machine.get("processor"), cores and f"{cores} cores", machine.get("memory"))
    return ", ".join(filter(None, parts)) or "an unknown machine"


def work_asked(scenario: Scenario) -> Traits:
    """What is known of the work before it runs."""
    settings = {
        key: PurePosixPath(value).name if key in _PATHS else value
        for key, value in scenario.settings.items()
        if not key.startswith(_NO_EFFECT_ON_WORK)
    }
    return {"command": scenario.kind, **settings}


def work_done(scenario: Scenario) -> Traits | None:
    """What running showed, such as other data under the same name. None if it stopped early."""
    if scenario.divergence or scenario.verdict in ("error", "skipped"):
        return None
    done = {f"data {key}": value for key, value in scenario.data.items()}
    done |= _only(scenario.execution, "device", "threads_per_rank")
    if scenario.kind != "bench":  # which takes as many steps as fit in its budget
        done |= _only(scenario.counts, "steps", "documents", "tokens", "targets")
    return done


def why_apart(scenario: Scenario, other: Scenario) -> str:
    """How `scenario` is unlike `other`."""
    if found := differences(machine_of(scenario.origin), machine_of(other.origin)):
        return f"another machine ({some_of(found, 3, '; ')})"
    found = differences(work_asked(scenario), work_asked(other))
    found = found or differences(work_done(scenario) or {}, work_done(other) or {})
    return f"another workload ({some_of(found, 3, '; ')})"


def differences(these: Traits, those: Traits) -> list[str]:
    return [
        f"{key}: {these.get(key, 'unset')}, not {those.get(key, 'unset')}"
        for key in {**these, **those}
        if these.get(key) != those.get(key)
    ]


def _only(traits: Traits, *keys: str) -> dict[str, str]:
    return {key: traits[key] for key in keys if key in traits}
