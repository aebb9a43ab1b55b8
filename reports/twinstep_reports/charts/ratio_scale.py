"""An axis for error over allowance, which runs from exactly 0 to infinity."""

import math
from collections.abc import Collection

from matplotlib.axes import Axes

from .canvas import INK, VERMILION, WARNING_WASH

_LOWEST_POWER = -3
_HIGHEST_POWER = 12


class RatioScale:
    """Logarithmic, with what lies beyond either end drawn at that end, and labelled so."""

    def __init__(self, ratios: Collection[float]) -> None:
        powers = [math.log10(ratio) for ratio in ratios if 0 < ratio < math.inf]
        lowest = math.floor(max(min([-1, *powers]), _LOWEST_POWER))
        highest = math.ceil(min(max([1, *powers]), _HIGHEST_POWER))
        self._stride = math.ceil((highest - lowest) / 7)
        # Multiples of the stride, so that a ratio of 1 always has a tick.
        self._low = lowest // self._stride * self._stride
        self._high = math.ceil(highest / self._stride) * self._stride
        self._clips_low = any(ratio < 10**self._low for ratio in ratios)
        self._clips_high = any(power > self._high for power in powers)
        self._infinity = self._high + self._stride if math.inf in ratios else None

    def position(self, ratio: float) -> float:
        if ratio == math.inf and self._infinity is not None:
            return self._infinity
        return min(max(math.log10(ratio), self._low), self._high) if ratio > 0 else self._low

    def along_x(self, axes: Axes) -> None:
        low, high = self._limits()
        axes.set_xticks(*self._ticks())
        axes.set(xlim=(low, high), xlabel="error / allowance")
        axes.axvspan(0, high, color=WARNING_WASH, linewidth=0, zorder=0)
        axes.axvline(0, color=VERMILION, linestyle="--", linewidth=1, zorder=1)
        axes.text(0, 1.01, " fails →", transform=axes.get_xaxis_transform(), color=INK, size=8)

    def along_y(self, axes: Axes) -> None:
        low, high = self._limits()
        axes.set_yticks(*self._ticks())
        axes.set(ylim=(low, high), ylabel="error / allowance")
        axes.axhspan(0, high, color=WARNING_WASH, linewidth=0, zorder=0)
        axes.axhline(0, color=VERMILION, linestyle="--", linewidth=1, zorder=1)
        axes.annotate(
            "↑ fails", (0.01, 0), (0, 3), axes.get_yaxis_transform(), "offset points", size=8
        )

    def _limits(self) -> tuple[float, float]:
        margin = 0.3 * self._stride
        return self._low - margin, (self._infinity or self._high) + margin

    def _ticks(self) -> tuple[list[int], list[str]]:
        powers = list(range(self._low, self._high + 1, self._stride))
        labels = [f"{10.0**power:g}" if abs(power) < 4 else f"1e{power}" for power in powers]
        if self._clips_low:
            labels[0] = f"≤{labels[0]}"
        if self._clips_high:
            labels[-1] = f"≥{labels[-1]}"
        return (
            (powers, labels)
            if self._infinity is None
            else ([*powers, self._infinity], [*labels, "∞"])
        )
