"""Says how long the rest will take."""

import time


class Pace:
    """Of a count that grows evenly, from the first one that it is told."""

    def __init__(self) -> None:
        self._first: tuple[int, float] | None = None

    def left(self, count: int, last: int) -> str:
        """The end of a line of progress. Empty until the count has grown."""
        now = time.monotonic()
        first, then = self._first = self._first or (count, now)
        if count == first or (seconds := (now - then) / (count - first) * (last - count)) < 1:
            return ""
        return (
            f"; about {seconds:.0f} s left"
            if seconds < 120
            else f"; about {seconds / 60:.0f} min left"
        )
