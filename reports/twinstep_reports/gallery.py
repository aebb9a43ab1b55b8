"""Turns charts into image files, each with a name of its own."""

import base64
import re
from dataclasses import dataclass

from .charts.canvas import Chart

_MEDIA_TYPES = {"png": "image/png", "svg": "image/svg+xml"}


@dataclass(frozen=True)
class Image:
    anchor: str
    title: str
    caption: str
    wide: bool
    data_url: str


class Gallery:
    def __init__(self, image_format: str) -> None:
        self._format = image_format
        self.files: dict[str, bytes] = {}

    def add(self, topic: str, chart: Chart) -> Image:
        # A title is a user's text, and so never a path as it stands.
        words = re.findall("[a-z0-9]+", f"{topic} {chart.title}".lower())
        stem = wanted = "-".join(words)[:80]
        copy = 1
        while f"{stem}.{self._format}" in self.files:
            copy += 1
            stem = f"{wanted}-{copy}"
        content = self.files[f"{stem}.{self._format}"] = chart.encode(self._format)
        url = f"data:{_MEDIA_TYPES[self._format]};base64,{base64.b64encode(content).decode()}"
        return Image(stem, chart.title, chart.caption, chart.wide, url)
