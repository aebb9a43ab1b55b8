"""Where in its step a training loop is."""

from enum import Enum, auto


class Phase(Enum):
    START = auto()  # nothing has been trained yet
    FORWARD = auto()  # up to the next backward
    BACKWARD = auto()
    GRADIENT = auto()  # after a backward, while the script may change the gradient or update
    UPDATE = auto()  # inside an optimizer's step
    WRITING = auto()  # the passes are our own replays
    AWAITING_LOG = auto()  # of a Trainer, about the step that was written
    ENDED = auto()


_IN_THE_LOOP = {Phase.FORWARD, Phase.BACKWARD, Phase.UPDATE, Phase.WRITING}
_NEXT = {
    Phase.START: _IN_THE_LOOP,
    Phase.FORWARD: _IN_THE_LOOP | {Phase.GRADIENT},
    Phase.BACKWARD: {Phase.GRADIENT},
    Phase.GRADIENT: _IN_THE_LOOP | {Phase.GRADIENT},
    Phase.UPDATE: {Phase.GRADIENT},
    Phase.WRITING: {Phase.FORWARD, Phase.AWAITING_LOG},
    Phase.AWAITING_LOG: {Phase.FORWARD},
    Phase.ENDED: set(),
}


def may_follow(phase: Phase, earlier: Phase) -> bool:
    return phase is Phase.ENDED or phase in _NEXT[earlier]
