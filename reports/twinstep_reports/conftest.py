import html
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from .__main__ import main
from .reader import read_results
from .results import Result
from .testing.samples import save


@dataclass(frozen=True)
class Report:
    page: Path

    @property
    def figures(self) -> list[Path]:
        return sorted(self.page.parent.glob("report-figures/[!.]*"))

    @property
    def sections(self) -> list[str]:
        return re.findall(r'<section id="(\w+)"', self.page.read_text(encoding="utf-8"))

    def text(self, section: str = "") -> str:
        """The words of a section, or else of the header."""
        pattern = f'<section id="{section}">.*?</section>' if section else "<header.*?</header>"
        markup = re.findall(pattern, self.page.read_text(encoding="utf-8"), re.DOTALL)[0]
        words = re.sub("<[^>]*>", "", re.sub("</t[dh]>|<br>", " ", markup))
        return " ".join(html.unescape(words).split())


@pytest.fixture
def read(tmp_path: Path) -> Callable[..., list[Result]]:
    return lambda *documents: read_results(save(tmp_path, documents))


@pytest.fixture
def report(tmp_path: Path) -> Callable[..., Report]:
    """Makes the page of some results. A warning, as of a missing glyph, fails the test."""

    def make(*documents: object, image_format: str = "svg") -> Report:
        page = tmp_path / "report.html"
        words = [*save(tmp_path, documents), "--out", page, "--format", image_format]
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            warnings.simplefilter("error", RuntimeWarning)
            assert main(list(map(str, words))) == 0
        return Report(page)

    return make
