"""Reads result files. Only the format, the verdicts and the scenarios' names are required."""

import json
import math
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

from .errors import InputError
from .json_table import FieldError, JsonTable
from .results import (
    VERDICTS,
    Bug,
    Comparison,
    Gate,
    GateChange,
    GatedScript,
    Incident,
    Interval,
    Memory,
    Origin,
    Packs,
    Result,
    Scenario,
    Speed,
    Step,
    SweepTally,
    Trainer,
    Watch,
)
from .wording import printable

FORMAT = "twinstep-result/1"
_COMMANDS = ("run", "check", "watch", "train", "bench", "repro", "sweep", "gate")
_WRITE_ONE = f"give what --json writes for one of {', '.join(_COMMANDS)}"


def read_results(paths: Sequence[Path]) -> list[Result]:
    """A file that is named twice, as by two globs, is read once."""
    results = {path.absolute(): read_result(path) for path in paths}
    return list(results.values())


def read_result(path: Path) -> Result:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot read ({error.strerror}); {_WRITE_ONE}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not JSON ({error}); {_WRITE_ONE}") from error

    found = document.get("format") if isinstance(document, dict) else None
    if found != FORMAT:
        if str(found).startswith("twinstep-result/"):
            raise InputError(f"{path}: is a {found}, and this reads {FORMAT}; upgrade Twinstep")
        raise InputError(f"{path}: not a {FORMAT}; {_WRITE_ONE}")
    try:
        return _result(JsonTable(document), printable(str(path)))
    except (FieldError, RecursionError) as error:
        raise InputError(f"{path}: {error}; write the result again") from error


def _result(top: JsonTable, file: str) -> Result:
    base = top.table("base")
    origin = Origin(
        file=file,
        command=top.text("command"),
        version=top.text("version"),
        commit=top.text("commit"),
        base=base.text("command") or " at ".join(_present(base, "revision", "commit")),
        time=_time(top),
        libraries=top.table("libraries").flattened(),
        machine=top.table("machine").flattened(),
    )
    if not top.has("scenarios"):
        raise top.wrong("scenarios", "a list")
    tallies = top.table("sweep").table("by_precision")
    return Result(
        origin=origin,
        verdict=top.choice("verdict", VERDICTS),
        summary=top.text("summary"),
        reason=top.text("reason"),
        scenarios=[_scenario(each, _kind(top, each), origin) for each in top.tables("scenarios")],
        sweep=[_tally(name, tallies.table(name)) for name in tallies.names()],
    )


def _present(table: JsonTable, *keys: str) -> list[str]:
    return [table.text(key) for key in keys if table.text(key)]


def _time(top: JsonTable) -> datetime | None:
    if not top.text("time"):
        return None
    try:
        time = datetime.fromisoformat(top.text("time").replace("Z", "+00:00"))
        return time.replace(tzinfo=time.tzinfo or timezone.utc).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        raise top.wrong("time", "like 2030-01-31T12:00:00Z") from None


def _kind(top: JsonTable, scenario: JsonTable) -> str:
    """A scenario that stopped early lacks its command's own fields, but names the command."""
    evidence = {
        "gate": top.has("base") or scenario.has("gate"),
        "sweep": top.has("sweep"),
        "repro": scenario.has("bug") or scenario.has("repro"),
        "bench": scenario.has("bench"),
        "train": scenario.has("finished"),
        "watch": scenario.has("watch"),
        "check": scenario.table("scenario").has("producer"),
    }
    named = [word for word in scenario.text("command").split() if word in _COMMANDS]
    return [*(kind for kind, holds in evidence.items() if holds), *named, "run"][0]


def _scenario(table: JsonTable, kind: str, origin: Origin) -> Scenario:
    if not table.has("name"):
        raise table.wrong("name", "text")
    resolved, speed, bench, memory = map(table.table, ("scenario", "speed", "bench", "memory"))
    return Scenario(
        origin=origin,
        kind=kind,
        name=table.text("name"),
        setup=table.text("setup") or _setup(resolved),
        description=resolved.text("description"),
        command=table.text("command"),
        settings=resolved.flattened(),
        verdict=table.choice("verdict", VERDICTS),
        reason=table.text("reason"),
        divergence=_divergence(table.table("first_divergence")),
        not_checked=table.texts("not_checked"),
        notices=table.texts("notices"),
        warnings=[
            ": ".join(filter(None, (each.text("tensor"), each.text("message"))))
            for each in table.tables("warnings")
        ],
        tested=table.table("tested").flattened(),
        counts=table.table("counts").flattened(),
        data=table.table("data").flattened(),
        execution=table.table("execution").flattened(),
        needed_flops=table.table("flops").count("needed"),
        steps=[_step(each) for each in table.tables("steps")],
        reference_losses=table.table("reference").numbers("losses"),
        speed=_speed(speed),
        trainers=[_trainer(each) for each in bench.tables("trainers")],
        matmul_ceiling=bench.table("ceilings").amount("matmul_flops_per_second"),
        phase_seconds=_seconds(bench.table("phase_seconds") or speed.table("phase_seconds")),
        operation_seconds=_seconds(bench.table("operation_seconds")),
        memory=Memory(
            memory.amounts("state_bytes_per_rank"),
            memory.amounts("predicted_state_bytes_by_stage"),
            resolved.table("zero").count("stage"),
        ),
        packs=_packs(table.table("packs")),
        bug=_bug(table.table("bug"), table.table("repro")) if kind == "repro" else None,
        gate=_gate(table.table("gate")),
        watch=_watch(table) if kind == "watch" else None,
    )


def _watch(scenario: JsonTable) -> Watch:
    table = scenario.table("watch")
    history = table.table("history")
    return Watch(
        steps=history.amounts("step"),
        steps_per_point=history.count("steps_per_point") or 1,
        values={key: history.numbers(key) for key in ("loss", "rate", "gradient", "update")},
        judged={each.count("step") or 0: each.text("verdict") for each in table.tables("judged")},
        incidents=[
            Incident(each.count("step") or 0, *map(each.text, ("cause", "message", "where")))
            for each in scenario.tables("incidents")
        ],
    )


def _setup(resolved: JsonTable) -> str:
    return f"{resolved.table('model').text('model_type')} {resolved.text('precision')}".strip()


def _comparison(table: JsonTable, step: int) -> Comparison:
    error, allowed = table.number("error"), table.number("allowed")
    return Comparison(
        step=step,
        stage=table.text("stage"),
        tensor=table.text("tensor"),
        quantity=table.text("quantity"),
        error=math.nan if error is None else error,
        allowed=math.nan if allowed is None else allowed,
        size=table.number("size"),
        hint=table.text("hint"),
        module=table.text("module") if table.has("module") else None,
        direction=table.text("direction"),
        tokens=table.text("tokens"),
        next=table.text("next"),
        cause=table.text("cause"),
        where=table.text("where"),
    )


def _divergence(table: JsonTable) -> Comparison | None:
    return _comparison(table, table.count("step") or 0) if table else None


def _step(table: JsonTable) -> Step:
    number = table.count("step")
    if number is None:
        raise table.wrong("step", "a whole number")
    return Step(
        number=number,
        loss=table.number("loss"),
        needed_flops=table.table("totals").table("flops").count("needed"),
        # An allowance that is not finite is written as null, and gives no ratio to draw.
        comparisons=[
            _comparison(each, number) for each in table.tables("comparisons") if each.has("allowed")
        ],
    )


def _interval(table: JsonTable, key: str) -> Interval | None:
    value = table.amount(key)
    if not value:
        return None
    return Interval(value, table.amount("low") or 0, table.amount("high") or math.inf)


def _speed(table: JsonTable) -> Speed:
    return Speed(
        _interval(table, "speedup"),
        table.amount("tokens_per_second"),
        table.amount("ceiling_fraction") or table.amount("utilisation"),
        _interval(table.table("rate"), "value"),
    )


def _trainer(table: JsonTable) -> Trainer:
    return Trainer(
        name=table.text("name"),
        kind=table.text("kind"),
        speed=_speed(table),
        against_scenario=_interval(table.table("against_scenario"), "speedup"),
        losses=table.numbers("losses"),
    )


def _seconds(table: JsonTable) -> dict[str, float]:
    return {printable(name): time for name in table.names() if (time := table.amount(name))}


def _packs(table: JsonTable) -> Packs | None:
    capacity, tokens = table.amount("capacity"), table.amounts("tokens")
    if not capacity or not tokens:
        return None
    padding = table.amounts("padding") or [0.0] * len(tokens)
    if len(padding) != len(tokens):
        raise table.wrong("padding", "as long as tokens")
    return Packs(capacity, tokens, padding)


def _bug(bug: JsonTable, repro: JsonTable) -> Bug:
    return Bug(
        trigger=bug.text("trigger"),
        source=bug.text("source"),
        fixed_verdict=repro.text("fixed_verdict"),
        fixed_divergence=_divergence(repro.table("fixed_divergence")),
        fixed_losses=repro.numbers("fixed_losses"),
        broken_losses=repro.numbers("broken_losses"),
        loss_gap=repro.number("loss_gap"),
        verdict_without_trigger=repro.text("verdict_without_trigger"),
        seeds=repro.count("seeds"),
        caught=repro.count("caught"),
    )


def _gate(table: JsonTable) -> Gate | None:
    if not table:
        return None
    changes = [
        GateChange(each.text("name"), _exact(each, "base"), _exact(each, "head"))
        for each in table.tables("changes")
    ]
    ratio = _interval(table, "time_ratio")
    sides = table.table("scripts")
    scripts = [_script(side, sides.table(side)) for side in ("base", "head") if sides]
    phases, modules = (
        [
            GateChange(each.text("name"), each.amount("base_seconds"), each.amount("head_seconds"))
            for each in table.table("time_changes").tables(kind)
        ]
        for kind in ("phases", "modules")
    )
    allowed = table.amount("max_slowdown")
    return Gate(table.text("answer"), ratio, allowed, changes, scripts, phases, modules)


def _script(side: str, table: JsonTable) -> GatedScript:
    return GatedScript(
        side=side,
        command=table.text("command"),
        ranks=table.count("ranks"),
        step_seconds=table.amount("step_seconds"),
        tokens_per_second=table.amount("tokens_per_second"),
        needed_flops_per_second=table.amount("needed_flops_per_second"),
        utilisation=table.amount("utilisation"),
        peak_resident_bytes=table.amount("peak_resident_bytes"),
        peak_gpu_bytes=table.amount("peak_gpu_bytes"),
    )


def _exact(table: JsonTable, key: str) -> float | None:
    count = table.count(key)
    return table.number(key) if count is None else count


def _tally(precision: str, table: JsonTable) -> SweepTally:
    return SweepTally(
        precision=printable(precision),
        scenarios=table.count("scenarios"),
        failed=table.count("failed"),
        comparisons=table.count("comparisons"),
        comparisons_not_checked=table.count("comparisons_not_checked"),
        worst_ratio=table.number("worst_ratio"),
    )
