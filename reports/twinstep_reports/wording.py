"""Numbers and names as a reader sees them."""

import math
import re
from collections.abc import Sequence

from .results import Comparison, Interval

MISSING = "\N{EN DASH}"
TIMES = "\N{MULTIPLICATION SIGN}"

# Control characters but tab and newline, what XML or UTF-8 cannot hold, and the overrides of
# direction, with which a name could reorder the text around it.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u202a-\u202e\u2066-\u2069]"
)


def escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: escaped(match[0]), text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def number(value: float | None) -> str:
    """Three digits."""
    if value is None:
        return MISSING
    if not math.isfinite(value):
        return "not finite"
    if 999.5 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.3g}")


def exact(value: float | None) -> str:
    """Every digit of a count."""
    return f"{value:,}" if isinstance(value, int) else number(value)


def factor(value: float | None) -> str:
    """Two decimals where they mean something."""
    return f"{value:.2f}" if value and 0.01 <= value < 100 else number(value)


def ratio(value: float | None) -> str:
    """Error over allowance. A failure never reads as 1."""
    if value == math.inf:
        return "∞"
    return factor(max(value, 1.01) if value and value > 1 else value)


def percent(fraction: float | None) -> str:
    if fraction is None or not math.isfinite(fraction):
        return number(fraction)
    return f"{number(100 * fraction)}%"


def in_units(value: float | None, unit: str) -> str:
    if value is None:
        return MISSING
    for prefix in ("", "k", "M", "G", "T", "P", "E", "Z"):
        if abs(value) < 999.5:
            return f"{value:.3g} {prefix}{unit}".rstrip()
        value /= 1000
    return f"{value:.3g} Y{unit}"


def seconds(value: float) -> str:
    return f"{number(value)} s" if value >= 1 else f"{number(1000 * value)} ms"


def interval(value: Interval | None) -> str:
    if value is None:
        return MISSING
    middle = f"{factor(value.value)}{TIMES}"
    if not value.bounded:
        return f"{middle} [no interval]"
    return f"{middle} [{factor(value.low)}, {factor(value.high)}]"


def place(comparison: Comparison) -> str:
    words = f"step {comparison.step}, stage {comparison.stage}"
    if comparison.module is not None:
        words += f", {comparison.direction} of {comparison.module or 'the outermost module'}"
    return f"{words}, tensor {comparison.tensor}" if comparison.tensor else words


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[str], most: int = 4, separator: str = ", ") -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(names[:most]) + rest
