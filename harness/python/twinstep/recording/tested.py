"""Says what was tested: the subject's model, data, libraries and commit."""

import hashlib
import json
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..support.documents import Piece

_LIBRARIES = (
    *("torch", "transformers", "peft", "trl", "accelerate", "deepspeed", "lightning"),
    *("triton", "liger_kernel", "flash_attn", "bitsandbytes", "torchao"),
)


def description_of(
    model: torch.nn.Module, trained: Mapping[str, torch.Tensor], first: Sequence[Piece]
) -> dict[str, Any]:
    """`first` are the documents of the first step."""
    source = getattr(getattr(model, "config", None), "_name_or_path", "")
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    description = {
        "model": type(model).__name__ + (f" from {source}" if source else ""),
        "parameters": sum(each.numel() for each in model.parameters()),
        "trained_parameters": sum(each.numel() for each in trained.values()),
        "versions": {"python": platform.python_version()}
        | {name: str(each) for name, each in found.items() if each},
        "commit": _commit(),
    }
    if first:
        digest = hashlib.sha256(
            json.dumps([each.document() for each in first]).encode()
        ).hexdigest()
        tokens = sum(len(each.ids) for each in first)
        description["data"] = (
            f"first step: {len(first)} documents with {tokens} tokens, SHA-256 {digest[:12]}"
        )
    return description


def _commit() -> str | None:
    """Of the repository that the script lies in."""
    folder = Path(getattr(sys.modules["__main__"], "__file__", "script")).absolute().parent
    if shutil.which("git") is None:
        return None
    words = [
        "git",
        "-C",
        str(folder),
        "--no-optional-locks",
        "describe",
        "--always",
        "--dirty",
        "--abbrev=12",
        "--exclude=*",
    ]
    return subprocess.run(words, capture_output=True, text=True, check=False).stdout.strip() or None
