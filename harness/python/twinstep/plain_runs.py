"""Runs the user's own module plainly, one document at a time, in place of the reference."""

import inspect
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import torch

from .documents import IGNORED
from .writer import Document, PlainRun

#: From the module and ids [rows, n], the logits [rows, n, vocabulary].
Logits = Callable[[Any, Any], Any]

# The judge's own list; harness/judge/noise/noise_runs.h explains it.
_NOISE_RUNS = json.loads((resources.files("twinstep") / "noise_runs.json").read_bytes())
_NARROW = (torch.bfloat16, torch.float16)


def default_logits(model: Any, ids: Any) -> Any:
    by_name = "input_ids" in inspect.signature(model.forward).parameters
    output = model(input_ids=ids) if by_name else model(ids)
    if isinstance(output, Mapping):
        return output["logits"]
    return output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)


class _Within(torch.nn.Module):  # type: ignore[misc]
    """Lets backward too run while `functional_call` has other tensors in the model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, body: Callable[[], Any]) -> Any:
        return body()


@dataclass(frozen=True)
class _Way:
    """How one run computes."""

    dtype: Any = None  # of the weights; None: their own
    round_to: Any = None  # what the matrices are rounded to first
    working: Any = None  # what products read
    scale: float = 1  # on the loss
    together: int = 1  # documents in a pass


class PlainRunner:
    """Leaves the model's weights, buffers and gradients as they are."""

    def __init__(
        self, model: Any, trained: Collection[str], weighting: str, logits: Logits
    ) -> None:
        self._model, self._trained = model, trained
        self._by_token = weighting == "token"
        self._logits = logits

    def runs(
        self, documents: Sequence[Document], working: Any, scale: float, batch_size: int
    ) -> list[PlainRun]:
        """The truth, then samples of the noise where products read the dtype `working`."""
        ways = [
            _Way(torch.float64, round_to=working)
            if run["wide_activations"]
            else _Way(working=working, scale=scale * run["loss_factor"])
            for run in _NOISE_RUNS
            if not (run["wide_activations"] and working == torch.float32)
        ]
        ways = list(dict.fromkeys(ways))  # `fused` is the module's own choice, so some are alike
        if batch_size > 1 and any(each.dtype in _NARROW for each in self._model.parameters()):
            # PyTorch sums some gradients token by token in the weights' dtype, over a whole batch.
            ways.append(_Way(working=working, scale=scale, together=batch_size))
        truth = self._run(documents, _Way(torch.float64))
        return [truth, *(self._finite_run(documents, way) for way in ways)]

    def _finite_run(self, documents: Sequence[Document], way: _Way) -> PlainRun:
        # One document's gradient may overflow where the step's did not.
        for halvings in range(32 if way.working == torch.float16 else 1):
            run = self._run(documents, replace(way, scale=way.scale / 2**halvings))
            if all(each.isfinite().all() for each in run.gradient.values()):
                break
        return run

    def _run(self, documents: Sequence[Document], way: _Way) -> PlainRun:
        def converted(tensor: Any, is_matrix: bool) -> Any:
            tensor = tensor.detach()
            if is_matrix and way.round_to and tensor.is_floating_point():
                tensor = tensor.to(way.round_to)
            return tensor.to(way.dtype) if way.dtype and tensor.is_floating_point() else tensor

        model = self._model
        tensors = {name: converted(each, each.dim() > 1) for name, each in model.named_parameters()}
        leaves = {name: tensors[name].requires_grad_() for name in self._trained}
        tensors |= {name: converted(each, False).clone() for name, each in model.named_buffers()}
        device = next(iter(leaves.values())).device
        terms = torch.func.functional_call(
            _Within(model),
            {f"model.{name}": tensor for name, tensor in tensors.items()},
            (lambda: self._backward(documents, device, way),),
        )
        stored = torch.float64 if way == _Way(torch.float64) else torch.float32
        gradient = {
            name: (torch.zeros_like(leaf) if leaf.grad is None else leaf.grad).to("cpu", stored)
            for name, leaf in leaves.items()
        }
        return PlainRun(terms, {name: each / way.scale for name, each in gradient.items()})

    @torch.enable_grad()  # type: ignore[untyped-decorator]
    def _backward(self, documents: Sequence[Document], device: Any, way: _Way) -> Any:
        def rows(batch: Sequence[Document], key: str, padding: int) -> Any:
            tensors = [torch.tensor(each[key], device=device) for each in batch]
            return torch.nn.utils.rnn.pad_sequence(tensors, True, padding)

        counts = [sum(label != IGNORED for label in each["labels"][1:]) for each in documents]
        documents = [each for each, count in zip(documents, counts, strict=True) if count > 0]
        autocast = way.working in _NARROW and any(
            each.dtype != way.working for each in self._model.parameters()
        )
        terms = [torch.zeros(0, dtype=torch.float64)]
        for first in range(0, len(documents), way.together):
            batch = documents[first : first + way.together]
            # The last token predicts nothing, and a causal model never sees what pads its right.
            ids, targets = (
                rows(batch, "input_ids", 0)[:, :-1],
                rows(batch, "labels", IGNORED)[:, 1:],
            )
            with torch.autocast(device.type, way.working if autocast else None, enabled=autocast):
                logits = self._logits(self._model, ids).reshape(*ids.shape, -1)
            chosen = targets != IGNORED
            losses = torch.nn.functional.cross_entropy(
                logits[chosen].to(torch.promote_types(logits.dtype, torch.float32)),
                targets[chosen],
                reduction="none",
            )
            own_counts = chosen.sum(1, keepdim=True).expand_as(chosen)[chosen]
            weighted = losses.double() / (
                sum(counts) if self._by_token else own_counts * len(documents)
            )
            (weighted.sum() * way.scale).backward()
            terms.append(weighted.detach().cpu())
        return torch.cat(terms)
