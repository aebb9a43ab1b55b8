"""Puts all but the first case of a test marked `mostly_long` into the long tier."""

import pytest


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("mostly_long"):
            if item.function in seen:
                item.add_marker("long")
            seen.add(item.function)
