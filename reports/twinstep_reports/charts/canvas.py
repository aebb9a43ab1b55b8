"""What all figures share: the palette, the style, labels that stay text, and the encoding."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import matplotlib.style
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from .. import wording

# Okabe and Ito's colours, which stay apart under each kind of colour blindness. Whatever has a
# colour also has a marker, a dash, a hatch or a word of its own.
BLUE = "#0072b2"
SKY = "#56b4e9"
ORANGE = "#e69f00"
VERMILION = "#d55e00"
INK = "#1a1a1a"
GREY = "#999999"
WARNING_WASH = "#fdf0e6"

WIDE = 10.8  # inches, each 100 pixels of the page
HALF = 5.3
_FONT = "DejaVu Sans"  # comes with matplotlib
_PNG_DPI = 150

_STYLE = {
    "font.family": [_FONT, "sans-serif"],
    "font.size": 9,
    "text.parse_math": False,  # a $ in a name is a $
    "text.hinting": "none",  # which is slow, and adds nothing at this resolution
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "figure.constrained_layout.wspace": 0.05,
    "grid.color": "#e6e6e6",
    "lines.markersize": 5,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "twinstep",  # the same result gives the same bytes
}


@dataclass(frozen=True)
class Chart:
    figure: Figure
    title: str
    caption: str

    @property
    def wide(self) -> bool:
        return bool(self.figure.get_figwidth() > HALF)

    def encode(self, image_format: str) -> bytes:
        file = io.BytesIO()
        metadata = {"Date": None} if image_format == "svg" else None
        self.figure.savefig(file, format=image_format, dpi=_PNG_DPI, metadata=metadata)
        return file.getvalue()


@contextmanager
def report_style() -> Iterator[None]:
    """Charts are drawn and encoded inside this, where a user's matplotlibrc has no say."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def new_figure(subject: str, width: float, height: float, *, fitted: bool = True) -> Figure:
    """The subject is drawn too, since the figure's file travels without its page."""
    figure = Figure(figsize=(width, height), layout="constrained" if fitted else None)
    figure.suptitle(label(subject, int(9 * width)), x=0.005, ha="left", fontweight="bold", size=10)
    return figure


def add_legend(figure: Figure, axes: Axes, **options: Any) -> None:
    """Below the plots, where it can cover nothing."""
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside lower center", ncols=len(handles), **options)


def label(text: str, most: int = 48) -> str:
    """One short line. What the font lacks is spelled as an escape, since all boxes look alike."""
    text = "".join(each if ord(each) in _glyphs() else wording.escaped(each) for each in text)
    half = (most - 1) // 2
    return text if len(text) <= most else f"{text[:half]}…{text[-half:]}"


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Row i is at y = i, from the top."""
    axes.set_yticks(range(len(names)), [label(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def note_rows(axes: Axes, notes: Sequence[str]) -> None:
    """A column of text to the right of the rows."""
    column = axes.secondary_yaxis("right")
    column.set_yticks(range(len(notes)), notes)
    column.tick_params(length=0)
    column.spines["right"].set_visible(False)


def whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def unit_ticks(axis: Axis, unit: str) -> None:
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: wording.in_units(value, unit)))


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(_FONT)).get_charmap())
