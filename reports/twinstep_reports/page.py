"""Puts the page together."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from . import wording
from .charts.canvas import report_style
from .gallery import Gallery
from .history import oldest_first, separations, series_of
from .likeness import describe_machine
from .results import Result
from .sections import draw_sections
from .verdicts import outcome, verdicts_of


def render_page(results: Sequence[Result], image_format: str) -> tuple[str, dict[str, bytes]]:
    """The HTML, and the files of the figures that it embeds, by name."""
    all_series = series_of(results)
    verdicts = verdicts_of(results, all_series)
    gallery = Gallery(image_format)
    with report_style():
        sections = draw_sections(verdicts.scenarios, all_series, gallery)

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(wording=wording, outcome=outcome, describe_machine=describe_machine)
    html: str = environment.get_template("page.html").render(
        results=oldest_first(results)[::-1],
        verdicts=verdicts,
        sections=sections,
        histories=[each for each in all_series if len(each.runs) > 1],
        separations=separations(all_series),
    )
    return html, gallery.files
