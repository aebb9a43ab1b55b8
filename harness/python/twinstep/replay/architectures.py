"""Finds out whether the program's reference implements a module. The program decides."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..verdict import ProgramError, find_program


@dataclass(frozen=True)
class Architecture:
    #: Its config.json, unless the reference is known to lack the model.
    config: dict[str, Any] | None = None
    #: Whether the program said that it has it. Without a program to ask, `check` decides later.
    confirmed: bool = False
    length_limit: int | None = None

    def needs_plain_runs(self, longest_document: int) -> bool:
        return not self.confirmed or longest_document > (self.length_limit or longest_document)


def architecture_of(model: torch.nn.Module) -> Architecture:
    libraries = ("transformers.", "torch.nn.modules.")
    stock = all(type(module).__module__.startswith(libraries) for module in model.modules())
    # `model.to(torch.bfloat16)` rounds the rotary frequencies too, which makes another model.
    rounded = any(each.dtype in (torch.bfloat16, torch.float16) for each in model.buffers())
    if not stock or rounded or not _is_language_model(model):
        return Architecture()
    config = _config_of(model)
    try:
        facts = _ask_program(config)
    except ProgramError:
        return Architecture(config)
    if facts.get("architecture") != type(model).__name__ or not facts["trainable"]:
        return Architecture()
    return Architecture(config, confirmed=True, length_limit=facts.get("length_limit"))


def _is_language_model(model: torch.nn.Module) -> bool:
    return (
        type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
        and isinstance(model.get_input_embeddings(), torch.nn.Embedding)
        and isinstance(model.get_output_embeddings(), torch.nn.Linear)
    )


def _config_of(model: torch.nn.Module) -> dict[str, Any]:
    """Where the module and its config may differ, the module is right."""
    config: dict[str, Any] = json.loads(model.config.to_json_string(use_diff=False))
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    # No step that really used dropout is judged by it.
    config |= {key: 0 for key in config if key.endswith(("_pdrop", "_dropout"))}
    return config | {
        "architectures": [type(model).__name__],
        "tie_word_embeddings": head.weight is embedding.weight,
        "pad_token_id": embedding.padding_idx,
    }


def _ask_program(config: dict[str, Any]) -> dict[str, Any]:
    """What `flops` says of the config; nothing if it refuses it."""
    with tempfile.TemporaryDirectory() as scratch:
        file, answer = Path(scratch, "config.json"), Path(scratch, "answer.json")
        file.write_text(json.dumps(config))
        words = [find_program(), "flops", str(file), "--json", str(answer)]
        done = subprocess.run(words, capture_output=True, check=False)
        if done.returncode not in (0, 2):
            raise ProgramError(f"twinstep exited with {done.returncode}")
        return json.loads(answer.read_bytes()) if done.returncode == 0 else {}
