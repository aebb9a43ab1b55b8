"""From what the taps heard in a step, the measures that go into its trace."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ...capture.modules.listener import Heard
from ...capture.modules.taps import Taps
from ...support import models
from ...support.causes import cause_of
from ...support.formats import roundoff
from ...trace.measures import Measure
from ..model import Replay
from .differences import Findings, check_function

#: Measures the modules of those passes against a plain model, or raises.
Compare = Callable[[Sequence[tuple[Replay, Taps]]], list[Measure]]


def within(path: str, name: str) -> str:
    return models.plain_name(f"{path}.{name}")


def replays_of(heard: Heard) -> list[tuple[Replay, Taps]]:
    return [
        (
            Replay(
                path=heard.paths[each.module],
                args=each.args,
                kwargs=each.kwargs,
                buffers={models.plain_name(key): one for key, one in each.buffers.items()},
                modes=each.modes,
                autocast=each.autocast or taps.autocast,
                draws=each.draws,
                same_code=False,
            ),
            taps,
        )
        for each, taps in heard.passes
        if each.module in heard.paths and not each.draws.hidden
    ]


def findings_of(
    heard: Heard, compare: Compare | None, working: torch.dtype, by_base: bool
) -> Findings:
    """`by_base` if the user has defined the gradient: finite differences then only give a name."""
    findings = Findings(notices=sorted(heard.notices))
    compared = False
    if compare is not None and (passes := replays_of(heard)):
        try:
            findings.measures, compared = compare(passes), True
        except Exception as error:  # the user's code may raise anything
            cause = cause_of(error)
            findings.notices.append(f"the modules could not be judged one by one ({cause})")
    findings.measures += [
        replace(each, module=within(heard.paths[model], each.module or ""))
        for model, each in heard.measures
        if model in heard.paths
    ]
    findings.measures += heard.whole
    if by_base and compared:
        return findings
    own = Findings()
    for call in reversed(heard.functions):  # as backward meets them
        module = within(heard.paths[call.model], call.path) if call.model in heard.paths else None
        if not (compared and module):
            check_function(call, module, roundoff(working), own)
    if by_base:
        findings.measures += [replace(each, decides=False) for each in own.measures]
        return findings
    return Findings(findings.measures + own.measures, findings.notices + own.notices, own.undecided)
