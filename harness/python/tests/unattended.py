"""`check -- COMMAND` on a function of this process, which saves starting Python for each case."""

import tempfile
from pathlib import Path
from unittest import mock

import twinstep
from twinstep.attach import attach
from twinstep.capture.sampling import structure

OPTIONS = {"steps": 3, "skip": 0, "strict": False, "require": ["gradient", "update"]}
OPTIONS |= dict.fromkeys(("weighting", "loss", "reference", "map"), "")


class _Recorded(BaseException):
    pass


def _halt():
    raise _Recorded


def check_function(train, **given):
    """The result, or {"verdict": "error", "reason": ...}."""
    with tempfile.TemporaryDirectory() as scratch:
        trace, events = Path(scratch, "trace"), {}
        options = OPTIONS | {"trace": trace, "scratch": scratch} | given
        session = attach(options, events.__setitem__, _halt)
        try:
            train()
            session.end()
        except _Recorded:
            pass
        finally:
            session.stop()
        if "unsampled" in events:
            return {"verdict": "unsampled", "reason": events["unsampled"], "events": events}
        if "error" in events or "recorded" not in events:
            return {"verdict": "error", "reason": events.get("error", "no step")}
        return twinstep.check(trace)


def check_sampled(train, **given):
    """As if its model were large. The verdict is "unsampled" where `check` would go on whole."""
    with mock.patch.object(structure, "LARGE_MODEL", 0):
        result = check_function(train, may_sample=True, **given)
        if "not_by_token" not in result.get("events", ()):
            return result
        return check_function(train, may_sample=True, by_blocks=True, **given)


def describe(result):
    """For the message of a failed assertion."""
    found = result.get("first_divergence") or {}
    keys = ("step", "stage", "module", "direction", "tensor", "quantity", "error", "allowed")
    keys += ("tokens", "hint")
    parts = [result["verdict"], result.get("reason"), *(found.get(key) for key in keys)]
    return " | ".join(str(each) for each in parts if each)
