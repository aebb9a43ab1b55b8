"""Holds head's modules against base's."""

from collections.abc import Mapping
from pathlib import Path

import torch

from ...support.causes import cause_of
from ...support.ranks import alone
from ..model import PlainRunner
from ..modules.differences import Findings
from .matching import Matching


def findings_by_base(
    model: torch.nn.Module, matching: Matching, weights: Mapping[str, torch.Tensor], file: Path
) -> Findings:
    """`weights` are head's, and `file` has its taps."""
    findings = Findings()
    if not file.exists():  # head skipped the step
        return findings
    try:
        passes, working, compute = torch.load(file, weights_only=False, mmap=True)
        given = {}
        for each in model.parameters():
            theirs = matching.to_base(each, weights)
            given[each] = (
                each if theirs is None else theirs.to(each.device, compute or theirs.dtype)
            )
        named = {name: given[each] for name, each in model.named_parameters(remove_duplicate=False)}
        with alone():
            findings.measures = PlainRunner(model, named).measure_modules(passes, working)
    except Exception as error:  # the user's code may raise anything
        cause = cause_of(error)
        findings.notices.append(
            f"base's model cannot repeat head's calls, so no module was held against it ({cause})"
        )
    return findings
