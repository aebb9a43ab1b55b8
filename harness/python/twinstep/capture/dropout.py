"""Finds dropout, and turns it off. No other run can repeat its random choices."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..support.patching import wrap

_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")


def _rates(model: Any) -> Iterator[tuple[str, Any, str]]:
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            named = "drop" in key or (key == "p" and "Dropout" in type(module).__name__)
            if named and "keep" not in key and isinstance(value, float) and 0 < value < 1:
                yield path, module, key


def rates_in_use(model: Any) -> list[str]:
    """The settings that look like dropout and are not zero."""
    return [
        f"{path}.{key} = {vars(each)[key]}" for path, each, key in _rates(model) if each.training
    ]


class DropoutSwitch:
    """Sets modules' rates to 0, and makes the functions ignore rates that are written in code."""

    def __init__(self, stack: ExitStack) -> None:
        self.was_on = False
        #: The modules whose rates were set to 0, each with those as they were, by attribute.
        self.silenced: WeakKeyDictionary[torch.nn.Module, dict[str, float]] = WeakKeyDictionary()
        self._passing = False
        self.on_dropout: Callable[[], None] = lambda: None  # where a function would have drawn
        for name in _FUNCTIONS:
            wrap(stack, torch.nn.functional, name, self._dropout)
        wrap(stack, torch.nn.functional, "scaled_dot_product_attention", self._attention)

    def turn_off(self, model: Any) -> None:
        for _, module, key in list(_rates(model)):
            self.was_on |= module.training
            self.silenced.setdefault(module, {})[key] = getattr(module, key)
            setattr(module, key, 0.0)

    @contextmanager
    def functions_on(self) -> Iterator[None]:
        self._passing = True
        try:
            yield
        finally:
            self._passing = False

    def _note(self, in_use: bool) -> None:
        if in_use and not torch.compiler.is_compiling():
            self.was_on = True
            self.on_dropout()

    def _dropout(self, original: Any, input: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._passing:
            return original(input, *arguments, **keywords)
        given = dict(zip(("p", "training"), arguments, strict=False)) | keywords
        self._note(given.get("training", True) and given.get("p", 0.5) > 0)
        return input

    def _attention(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._passing:
            return original(*arguments, **keywords)
        self._note((arguments[4] if len(arguments) > 4 else keywords.pop("dropout_p", 0)) > 0)
        return original(*(0.0 if i == 4 else each for i, each in enumerate(arguments)), **keywords)
