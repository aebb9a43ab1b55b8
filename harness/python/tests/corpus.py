"""The table of frozen verdicts, corpus.tsv. See docs/contributing.md.

A row's right outcome may list choices with `|`, and a bare `fail` is one at any stage. An outcome
is marked `unexplained` if the result lacks the words in the column `says`, or in the bug's own.
A frozen outcome lists choices only if the training itself differs between processors: after 316
steps in bf16, PyTorch's own gradient is mostly rounding on some, and then no check may pass it.
"""

import fcntl
import json
from dataclasses import astuple, dataclass, replace
from pathlib import Path

TABLE = Path(__file__).with_name("corpus.tsv")
NO_RUN = "-"  # of a case that has no broken form
UNEXPLAINED = ", unexplained"
RIGHT = 4  # the highest merit


@dataclass(frozen=True)
class Case:
    name: str
    right: str
    frozen: str
    right_broken: str
    frozen_broken: str
    says: str = ""  # of the broken form, if there is one

    @property
    def has_broken_form(self):
        return self.right_broken != NO_RUN

    def is_as_frozen(self, today, today_broken):
        return today in self.frozen.split("|") and today_broken in self.frozen_broken.split("|")


def read_cases(table=TABLE):
    return [Case(*line.split("\t")) for line in table.read_text().splitlines()[1:]]


def outcome_of(result):
    """`pass`, `warning`, `fail STAGE`, `incomplete` or `error`."""
    if found := result.get("first_divergence"):
        return f"fail {found['stage']}"
    warned = result["verdict"] == "pass" and result.get("warnings")
    return "warning" if warned else result["verdict"]


def outcomes_of(case, results):
    """As written, and broken. If the last result is right, it must also have the case's words."""
    *outcomes, outcome = map(outcome_of, results)
    last = results[-1]
    says = case.says or last.get("bug", {}).get("says", "")
    told = json.dumps([last.get(key) for key in ("first_divergence", "warnings", "oracle")])
    right = case.right_broken if case.has_broken_form else case.right
    if merit(outcome, right) == RIGHT and says not in told:
        outcome += UNEXPLAINED
    return (*outcomes, outcome, NO_RUN)[:2]


def _verdict(outcome):
    return outcome.removesuffix(UNEXPLAINED).split()[0].replace("warning", "pass")


def merit(outcome, right):
    """From 0, for a false pass or a false alarm, up to RIGHT."""
    choices = right.split("|")
    at_any_stage = "fail" in choices and _verdict(outcome) == "fail"
    if outcome in choices or (at_any_stage and not outcome.endswith(UNEXPLAINED)):
        return RIGHT
    if _verdict(outcome) in map(_verdict, choices):
        return 3
    return {"incomplete": 2, "error": 1}.get(outcome, 0)


def freeze(name, today, today_broken, table=TABLE):
    """Rewrites one row, unless it got worse. Several processes may do that at once."""
    with table.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        header, *lines = file.read().splitlines()
        row = [line.split("\t")[0] for line in lines].index(name)
        case = Case(*lines[row].split("\t"))
        if case.is_as_frozen(today, today_broken):
            return
        for right, old, new in (
            (case.right, case.frozen, today),
            (case.right_broken, case.frozen_broken, today_broken),
        ):
            if merit(new, right) < min(merit(each, right) for each in old.split("|")):
                raise ValueError(f"{name} got worse: from {old} to {new}, where {right} is right")
        case = replace(case, frozen=today, frozen_broken=today_broken)
        lines[row] = "\t".join(astuple(case)).rstrip("\t")
        file.seek(0)
        file.write("\n".join([header, *lines, ""]))
        file.truncate()
