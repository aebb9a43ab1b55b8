"""Typed access to a JSON object. A field may be absent or null, but not of another type."""

import json
import math
import sys
from typing import Any, TypeVar

from .wording import printable

T = TypeVar("T")

# No time, size or count lies beyond these, and an axis that reached there could overflow.
_SMALLEST_AMOUNT = 1e-40
_LARGEST_AMOUNT = 1e40


class FieldError(Exception):
    """Names the field, and what is wrong with it."""


class JsonTable:
    def __init__(self, fields: dict[str, Any], path: str = "") -> None:
        self._fields = fields
        self._path = path

    def __bool__(self) -> bool:
        return bool(self._fields)

    def has(self, key: str) -> bool:
        return self._fields.get(key) is not None

    def names(self) -> list[str]:
        return list(self._fields)

    def table(self, key: str) -> "JsonTable":
        return JsonTable(self._typed(key, dict, "an object"), f"{self._path}{key}.")

    def tables(self, key: str) -> list["JsonTable"]:
        items = self._items(key)
        return [items.table(index) for index in items.names()]

    def text(self, key: str) -> str:
        return printable(self._typed(key, str, "text"))

    def texts(self, key: str) -> list[str]:
        items = self._items(key)
        return [items.text(index) for index in items.names()]

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        if self._fields.get(key) not in choices:
            raise self.wrong(key, f"one of {', '.join(choices)}")
        return self.text(key)

    def number(self, key: str) -> float | None:
        """Also "nan" and "inf". The largest double stands for infinity."""
        value = self._fields.get(key)
        if value is None:
            return None
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            raise self.wrong(key, "a number") from None
        return math.inf if number == sys.float_info.max else number

    def numbers(self, key: str) -> list[float | None]:
        items = self._items(key)
        return [items.number(index) for index in items.names()]

    def amount(self, key: str) -> float | None:
        """A measurement that can be drawn: None if it is negative or not finite."""
        number = self.number(key)
        drawable = number == 0 or _SMALLEST_AMOUNT < (number or 0) < _LARGEST_AMOUNT
        return number if drawable else None

    def amounts(self, key: str) -> list[float]:
        """Empty unless all can be drawn, since an item's place has a meaning."""
        items = self._items(key)
        amounts = [each for each in map(items.amount, items.names()) if each is not None]
        return amounts if len(amounts) == len(items.names()) else []

    def count(self, key: str) -> int | None:
        """Exact, also from the decimal strings that hold FLOPs."""
        amount = self.amount(key)
        if amount is None or not amount.is_integer():
            return None
        digits = str(self._fields[key])
        return int(digits) if digits.isdecimal() else int(amount)

    def flattened(self, prefix: str = "") -> dict[str, str]:
        """Every value as text, by dotted key."""
        flat: dict[str, str] = {}
        for key, value in self._fields.items():
            if isinstance(value, dict):
                flat |= self.table(key).flattened(f"{prefix}{key}.")
            elif value is not None:
                flat[printable(prefix + key)] = printable(_spelled(value))
        return flat

    def wrong(self, key: str, expected: str) -> FieldError:
        found = json.dumps(self._fields[key])[:40] if key in self._fields else "missing"
        return FieldError(f"{self._path}{key} is {found}, and should be {expected}")

    def _typed(self, key: str, kind: type[T], expected: str) -> T:
        value = self._fields.get(key)
        if value is None:
            return kind()
        if not isinstance(value, kind):
            raise self.wrong(key, expected)
        return value

    def _items(self, key: str) -> "JsonTable":
        items = enumerate(self._typed(key, list, "a list"))
        return JsonTable({f"[{index}]": item for index, item in items}, self._path + key)


def _spelled(value: object) -> str:
    # Tools such as jq rewrite 1.0 as 1, which is still the same setting.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
    )
