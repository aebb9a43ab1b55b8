"""Counts a model of transformers for the program (harness/input/scenario/library_model.cpp).

The first line of JSON has its config, and is answered with what it is made of. Each later one has
a document's length, and is answered with its multiply-adds.
"""

import json
import os
import sys
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypedDict

from ..data.errors import BadInput, error_answer

if TYPE_CHECKING:
    from .lengths import Costs
    from .library_model import LibraryModel

# With these, transformers would call kernels that need a GPU and values.
_KERNEL_LIBRARIES = ("causal_conv1d", "fla", "flash_attn", "kernels", "mamba_ssm", "torchao")


class _Request(TypedDict):
    config: Mapping[str, object]
    dtype: str
    length: int | None  # the longest; by default the model's positions
    is_only_length: bool


def _described(model: "LibraryModel", costs: "Costs") -> dict[str, object]:
    last, head, embeddings = costs.probes[-1], model.head(), set(model.embeddings())

    def parameter(name: str) -> dict[str, object]:
        each = model.parameters[name]
        role = "embedding" if each in embeddings else "head" if each is head else "matrix"
        return {
            "name": name,
            "shape": list(each.shape),
            "role": "gain" if role == "matrix" and each.dim() < 2 else role,
            "idle": max(each.numel() - last.met[each], 0) * (role == "matrix"),
        }

    table = model.whole.get_input_embeddings().weight
    return {
        "architecture": type(model.whole).__name__,
        "version": sys.modules["transformers"].__version__,
        "is_part": model.is_part,
        "vocab_size": table.shape[0],
        "hidden_size": getattr(model.config, "hidden_size", None) or table.shape[1],
        "tied_head": head is table,
        "groups": [[parameter(name) for name in group] for group in model.groups()],
        "probes": [each.length for each in costs.probes],
        "per_target": last.per_target,
        "per_pair": round(sum(last.per_pair.values()) / 3),
        "saved_in_blocks": costs.by_token(lambda each: each.saved_in_blocks),
        "saved_elsewhere": costs.by_token(lambda each: each.saved_elsewhere),
        "uncounted": sorted(last.uncounted),
    }


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _count(request: _Request) -> tuple["Costs", dict[str, object]]:
    import torch

    from .lengths import Costs
    from .library_model import build

    try:
        model = build(request["config"], getattr(torch, request["dtype"]))
    except (BadInput, ImportError):
        raise
    except Exception as error:
        raise BadInput(f"transformers cannot build it ({_first_line(error)})") from error
    positions = max(getattr(model.config, "max_position_embeddings", None) or 0, 0)
    if not (length := request["length"] or positions):
        raise BadInput("it names no limit on a document's length; give --length")
    try:
        costs = Costs(model, length, request["is_only_length"])
    except Exception as error:
        size = sum(each.numel() for each in model.parameters.values())
        raise RuntimeError(
            f"{type(model.whole).__name__} has {size:,} parameters, but its products cannot be "
            f"counted, since it does not run on tokens alone ({_first_line(error)})"
        ) from error
    return costs, _described(model, costs) | {"positions": positions or None}


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # whatever a library prints is not an answer
    sys.modules.update(dict.fromkeys(_KERNEL_LIBRARIES))  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.simplefilter("ignore")
    costs = None
    for line in sys.stdin.buffer:
        request = json.loads(line)
        answer: Mapping[str, object]
        try:
            if costs is None:
                costs, answer = _count(request)
            else:
                executed = costs.at(request["length"], lambda each: each.executed)
                answer = {
                    "needed": str(costs.needed(request["length"])),
                    "executed": str(max(executed, 0)),
                }
        except Exception as error:
            answer = error_answer(error, "torch transformers")
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
