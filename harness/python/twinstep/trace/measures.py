"""Distances of one result of one module, as the judge reads them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..support.documents import layout_of


@dataclass(frozen=True)
class Tokens:
    """The tokens of a batch, by which a module's results are cut into rows."""

    shape: tuple[int, ...]
    real: torch.Tensor  # [rows * length]: not padding
    places: torch.Tensor  # [2, real tokens]: each one's position in its document, and that's length

    @staticmethod
    def of(named: Mapping[str, object]) -> "Tokens | None":
        """From a call's arguments. None unless it is on text."""
        batch = {"input_ids": next(iter(named.values()), None)} | dict(named)
        ids: Any = batch["input_ids"]
        if not torch.is_tensor(ids) or ids.dim() != 2 or ids.is_floating_point():
            return None
        layout = layout_of(batch)
        places = torch.zeros(2, *ids.shape, dtype=torch.float64)
        for row, columns in layout.spans():
            places[0, row, columns] = torch.arange(len(columns), dtype=torch.float64)
            places[1, row, columns] = len(columns)
        real = layout.real.flatten()
        return Tokens(tuple(ids.shape), real, places.flatten(1)[:, real])

    def rows(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """[real tokens, the rest]. None if it has no row for each token."""
        if tensor.shape[:2] != self.shape and tensor.dim() == 4:
            tensor = tensor.transpose(1, 2)  # heads came first
        flat = tensor.dim() in (1, 2, 3) and len(tensor) == len(self.real)
        if not (tensor.shape[:2] == self.shape or flat) or not tensor.numel():
            return None
        rows = tensor.reshape(len(self.real), -1)
        return rows if self.places.shape[1] == len(rows) else rows[self.real.to(rows.device)]


@dataclass
class Measure:
    """harness/spec/module_evidence.h explains the fields."""

    module: str | None
    direction: str
    quantity: str
    method: str = "plain_code"
    tensor: str = ""
    rank: int | None = None
    site: str = ""
    decides: bool = True
    error: float = 0
    noise: float = 0
    size: float = 0
    roundoff: float = 0
    scale_error: float = 0
    scale_noise: float = 0
    free_error: float = 0
    free_noise: float = 0
    free_size: float = 0
    tokens: torch.Tensor | None = None

    def set_rows(
        self,
        errors: torch.Tensor,
        noise: torch.Tensor,
        sizes: torch.Tensor,
        places: torch.Tensor | None,
    ) -> None:
        self.error, self.noise, self.size = (float(each.norm()) for each in (errors, noise, sizes))
        if places is not None and self.error != 0:
            self.tokens = torch.cat([torch.stack([errors, noise, sizes]).double().cpu(), places])

    def set_distances(
        self,
        found: torch.Tensor,
        truth: torch.Tensor,
        samples: Sequence[torch.Tensor],
        tokens: Tokens | None,
    ) -> None:
        """`samples` are of the noise. What is not finite in the truth is left out."""
        by_token = tokens is not None and not self.tensor and tokens.rows(truth) is not None

        def rows(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.to(truth.device, torch.float64)
            return tokens.rows(tensor) if tokens and by_token else tensor.reshape(1, -1)

        true = rows(truth)
        finite = true.isfinite()
        true = true.where(finite, 0)
        squares = float(true.square().sum())

        def distances(tensor: torch.Tensor) -> tuple[torch.Tensor, float]:
            difference = (rows(tensor) - true).where(finite, 0)
            along = float((difference * true).sum()) / squares if squares else 0
            return difference.norm(dim=1), along

        errors, self.scale_error = distances(found)
        noise = torch.zeros_like(errors)
        for each in samples:
            own, along = distances(each.to(found.dtype))
            noise = noise.maximum(own.nan_to_num(1e30, 1e30))
            self.scale_noise = max(self.scale_noise, abs(along) if math.isfinite(along) else 1)
        self.set_rows(
            errors, noise, true.norm(dim=1), tokens.places if tokens and by_token else None
        )


def as_evidence(
    measures: Sequence[Measure],
) -> tuple[list[dict[str, Any]], dict[str, torch.Tensor]]:
    """A step's list `modules`, and its tensors `tokens`. One exact match stands for all of a
    module's, since they all say the same."""
    entries: list[dict[str, Any]] = []
    tokens, matched = {}, set()
    for each in measures:
        key = each.module, each.direction, each.method
        if each.error == 0 and key in matched and each.method != "finite_differences":
            continue
        matched.add(key)
        entries.append({name: value for name, value in vars(each).items() if name != "tokens"})
        if each.tokens is not None:
            tokens[str(len(entries))] = each.tokens
    return entries, tokens
