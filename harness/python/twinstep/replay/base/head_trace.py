"""Head's trace, as base reads it."""

import json
from pathlib import Path
from typing import Any

import torch

from ...trace.tensor_file import load_tensors


class HeadTrace:
    def __init__(self, folder: Path) -> None:
        self.header = json.loads((folder / "trace.json").read_bytes())
        self._files = sorted(folder.glob("step-*.json"))
        self._number = -1
        self.advance()
        self.shapes = {name: each.shape for name, each in self.tensors["weights"].items()}
        self.trained = list(self.tensors["updated"])

    def advance(self) -> bool:
        """To the next step. False if there is none."""
        self._number += 1
        if self._number == len(self._files):
            return False
        file = self._files[self._number]
        self.stem = file.stem
        self.step: dict[str, Any] = json.loads(file.read_bytes())
        self.observed: dict[str, Any] = self.step["observed"]
        self.tensors = load_tensors(file.with_suffix(".safetensors"))
        return True

    @property
    def applied(self) -> dict[str, torch.Tensor]:
        """The gradient that head's optimizer got."""
        every = self.tensors.get("applied_grad") or self.tensors.get("grad", {})
        absent = set(self.observed.get("without_gradient", ()))
        return {name: each for name, each in every.items() if name not in absent}
