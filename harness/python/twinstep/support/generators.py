"""The states of the global random generators: Python's, NumPy's and PyTorch's for the CPU."""

import pickle
import random
import sys
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class GeneratorStates:
    python: tuple[object, ...]
    numpy: object  # None without NumPy, which PyTorch imports where it is installed
    pytorch: bytes

    @staticmethod
    def now() -> "GeneratorStates":
        numpy = sys.modules.get("numpy")
        return GeneratorStates(
            random.getstate(),
            None if numpy is None else numpy.random.get_state(legacy=False),
            bytes(torch.get_rng_state().tolist()),
        )

    def is_current_outside_pytorch(self) -> bool:
        now = GeneratorStates.now()
        return now.python == self.python and pickle.dumps(now.numpy) == pickle.dumps(self.numpy)

    def restore(self) -> None:
        random.setstate(self.python)
        if self.numpy is not None and (numpy := sys.modules.get("numpy")) is not None:
            numpy.random.set_state(self.numpy)
        torch.set_rng_state(torch.tensor(list(self.pytorch), dtype=torch.uint8, device="cpu"))
