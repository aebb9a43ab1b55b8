"""python -m twinstep_reports RESULT.json... --out FILE.html"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .errors import InputError, ReportError
from .output import check_destinations, write_report
from .reader import read_results
from .wording import one_line


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"report: {message}; see --help")


def _parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="twinstep report", description="Draws results as one HTML page.")
    parser.add_argument(
        "results", nargs="+", type=Path, metavar="RESULT.json", help="what --json wrote"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="FILE.html", help="the page")
    parser.add_argument(
        "--figures", type=Path, metavar="DIR", help="for the figures (default: FILE-figures)"
    )
    parser.add_argument(
        "--format", choices=("png", "svg"), default="png", help="of the figures (default: png)"
    )
    return parser.parse_intermixed_args(words)


def _report(options: argparse.Namespace) -> None:
    page: Path = options.out
    folder: Path = options.figures or page.parent / f"{page.stem}-figures"
    results = read_results(options.results)
    check_destinations(page, folder, options.results)
    try:
        # Late, so that bad input is reported at once, and without these libraries.
        from .page import render_page
    except ImportError as error:
        raise ReportError(
            f"{page}: cannot be drawn without matplotlib and jinja2 ({error}); "
            "pip install matplotlib jinja2"
        ) from error
    html, figures = render_page(results, options.format)
    write_report(page, html, folder, figures)
    print(one_line(str(page)))


def main(words: Sequence[str] | None = None) -> int:
    try:
        _report(_parse(words))
    except ReportError as error:
        print(f"twinstep: {one_line(str(error))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
