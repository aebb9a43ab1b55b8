"""timm's Lamb, without the rest of timm."""

import importlib
import importlib.util
import sys

import torch


def lamb_class() -> type[torch.optim.Optimizer]:
    """Importing timm itself would need torchvision, and add its memory to the peer's."""
    for package in ("timm", "timm.optim"):
        spec = importlib.util.find_spec(package)
        if spec is None:
            raise SystemExit("timm is not installed; run this through ci/measure/peers")
        sys.modules[package] = importlib.util.module_from_spec(spec)  # found, but not run
    lamb: type[torch.optim.Optimizer] = importlib.import_module("timm.optim.lamb").Lamb
    return lamb
