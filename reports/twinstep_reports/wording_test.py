import math

import pytest

from . import wording


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (0.00068149, "0.000681"),
        (0.5, "0.50"),
        (1, "1.00"),
        (1.0001, "1.01"),  # a failure
        (226227.4, "226,227"),
        (1.284e6, "1.28e6"),
        (math.inf, "∞"),
    ],
)
def test_ratios(value, text):
    assert wording.ratio(value) == text


@pytest.mark.parametrize(("value", "text"), [(0, "0 B"), (999.6, "1 kB"), (161e6, "161 MB")])
def test_units(value, text):
    assert wording.in_units(value, "B") == text
