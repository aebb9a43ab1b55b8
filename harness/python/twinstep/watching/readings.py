"""The numbers of one optimizer's steps. harness/spec/watching.h explains a reading's fields."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.optim import Optimizer

from ..capture.layouts.parts import is_on_mesh, local
from ..capture.optimizer_copies import parameters_of
from ..capture.optimizers import is_trained
from ..support.ranks import world_size
from .elements import elements_of

_MOST_RATES, _MOST_SETTINGS = 32, 4
WEIGHTS = ""  # beside the keys of the optimizer's state

Elements = dict[str, torch.Tensor]
Group = Mapping[str, object]


@dataclass
class Reading:
    """Of one rank. Its norms are squared, and count a replicated element by the rank's share."""

    optimizer: int
    step: int
    skipped: bool = False
    loss: float | None = None
    tokens: float = 0
    gradient: float = 0
    last_update: float | None = None
    rates: list[float] = field(default_factory=list)
    declared_rate: float = 0
    weights: dict[str, str | float] = field(default_factory=dict)
    state: dict[str, str | float] = field(default_factory=dict)
    settings: list[tuple[str, float, float]] = field(default_factory=list)
    stale: bool = False
    loudest_tensor: str = ""
    loudest_share: float = 0
    fingerprint: float | None = None  # of the weights, unless they are shards on a mesh


def merged(every: Sequence[Reading]) -> dict[str, object]:
    """The judge's message. Ranks that hold the same weights are taken for replicas."""
    first, ranks = every[0], len(every)
    agree = first.fingerprint is not None and len({each.fingerprint for each in every}) == 1
    copies = ranks if agree else 1
    losses = {rank: each.loss for rank, each in enumerate(every) if each.loss is not None}
    updates = [each.last_update for each in every if each.last_update is not None]

    def largest(shifts: Sequence[dict[str, str | float]]) -> dict[str, str | float]:
        rank, shift = max(enumerate(shifts), key=lambda one: _size(one[1].get("relative", 0)))
        return shift | {"what": f"{shift['what']} on rank {rank}"} if shift and ranks > 1 else shift

    whole = replace(
        first,
        loss=sum(losses.values()) / len(losses) if losses else None,
        tokens=sum(each.tokens for each in every),
        gradient=math.sqrt(sum(each.gradient for each in every) / copies),
        last_update=math.sqrt(sum(updates) / copies) if updates else None,
        weights=largest([each.weights for each in every]),
        state=largest([each.state for each in every]),
        stale=any(each.stale for each in every),
    )
    loudest = max(losses, key=lambda rank: _size(losses[rank])) if len(losses) > 1 else None
    fields = {"replicas_agree": agree and ranks > 1, "loudest_rank": loudest}
    return vars(whole) | fields


def _size(value: str | float) -> float:
    return math.inf if math.isnan(float(value)) else float(value)


def _share_of(tensor: torch.Tensor) -> float:
    if not is_on_mesh(tensor):
        return 1
    mesh = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return float(math.prod(size for size, place in mesh if not place.is_replicate()) / world_size())


def _numbers_in(group: Group) -> dict[str, float]:
    numbers = {}
    for key, value in group.items():
        values = enumerate(value, 1) if key == "betas" else [("", value)]  # type: ignore[arg-type]
        for number, each in values:
            if type(each) in (int, float, bool) and key != "step" and not key.endswith("lr"):
                numbers[f"{key[:-1] if number else key}{number}"] = float(each)  # type: ignore[arg-type]
    return numbers


@dataclass
class Update:
    """One step of the optimizer, at the chosen elements."""

    step: int
    groups: Sequence[Group]
    before: Elements
    gradient: torch.Tensor
    has_gradient: list[bool]
    clipped_by: float
    after: Elements = field(default_factory=dict)


class Track:
    """Follows the tensors that one optimizer trains, even if the script makes that anew."""

    def __init__(
        self, number: int, optimizer: Optimizer, names: Mapping[torch.Tensor, str]
    ) -> None:
        self.number, self.optimizer = number, optimizer
        self.parameters = [each for each in parameters_of(optimizer) if is_trained(each)]
        self.names = [names.get(each, f"tensor {i}") for i, each in enumerate(self.parameters)]
        self.ends_step: bool | None = None  # backward follows its update, and no other optimizer
        self.current: Update | None = None
        self.last: Update | None = None
        states = (optimizer.state.get(each, {}) for each in self.parameters)
        self.step = max((int(each.get("step", 0)) for each in states), default=0)
        self._norms = torch.zeros(len(self.parameters), dtype=torch.float64, device="cpu")
        self._shares = torch.tensor([_share_of(each) for each in self.parameters], device="cpu")

    def before_update(self, loss_scale: float, clipped_by: float) -> Reading:
        """Its gradient has been multiplied by both."""
        self.step += 1
        groups = [dict(each) for each in self.optimizer.param_groups]
        gradients = [each.grad for each in self.parameters]
        self.last, before = self.current, self._elements()
        sampled = elements_of(gradients).cpu() / loss_scale
        has_gradient = [each is not None for each in gradients]
        self.current = Update(
            self.step, groups, _on_host(before), sampled, has_gradient, clipped_by
        )

        reading = self._of_last_update()
        norms = self._squared_norms(gradients) / (loss_scale * clipped_by) ** 2
        growth, loudest = (norms - self._norms).nan_to_num(0, 0, 0).max(0)
        self._norms, reading.gradient = norms, float(norms.sum())
        reading.loudest_tensor = self.names[int(loudest)]
        reading.loudest_share = float(growth) / reading.gradient if reading.gradient > 0 else 0
        rates = [float(each.get("lr") or 0) for each in groups]
        reading.rates = rates[: _MOST_RATES - 1] + sorted(rates[_MOST_RATES - 1 :])[-1:]
        declared = (each.get(key) for each in groups for key in ("initial_lr", "max_lr"))
        declared_rates = filter(None, [*declared, self.optimizer.defaults.get("lr")])
        reading.declared_rate = max(map(float, declared_rates), default=0)
        if not any(map(is_on_mesh, self.parameters)):
            reading.fingerprint = float(self.current.before[WEIGHTS].nan_to_num(1, 1, 1).sum())
        if self.last is not None and self.last.after:
            self._compare(self.last, self.current, reading)
        return reading

    def after_update(self) -> None:
        """The elements stay on their device, so that only the next reading waits for it."""
        if self.current is not None:
            self.current.after = self._elements()

    def at_the_end(self) -> Reading:
        self.last, self.current = self.current, None
        return self._of_last_update()

    def _of_last_update(self) -> Reading:
        reading = Reading(self.number, self.step)
        if (last := self.last) is not None and last.after:
            last.after = _on_host(last.after)
            sizes = torch.tensor([local(each).numel() for each in self.parameters], device="cpu")
            squares = (last.after[WEIGHTS] - last.before[WEIGHTS]).square().mean(1)
            reading.last_update = float((squares * sizes * self._shares).sum())
        return reading

    def _elements(self) -> Elements:
        states = [self.optimizer.state.get(each, {}) for each in self.parameters]
        keys = dict.fromkeys(key for each in states for key in each if isinstance(key, str))
        slots = {key: elements_of(each.get(key) for each in states) for key in keys}
        return slots | {WEIGHTS: elements_of(self.parameters)}

    def _squared_norms(self, gradients: Sequence[torch.Tensor | None]) -> torch.Tensor:
        own = {i: local(each) for i, each in enumerate(gradients) if each is not None}
        own = {i: e.coalesce().values() if e.is_sparse else e for i, e in own.items() if e.numel()}
        squares = torch.zeros_like(self._norms)
        if own:
            is_half = all(each.dtype == torch.float16 for each in own.values())
            norms = torch._foreach_norm(list(own.values()), 2, torch.float32 if is_half else None)
            norms = torch.stack([each.to(norms[0].device) for each in norms])
            squares[list(own)] = norms.detach().cpu().double().square()
        return squares * self._shares

    def _compare(self, last: Update, now: Update, reading: Reading) -> None:
        for key, earlier in last.after.items():
            found = now.before.get(key, torch.zeros_like(earlier))
            if found.equal(earlier) or not earlier.isfinite().all():
                continue
            sizes = earlier.norm(dim=1).clamp_min(earlier.norm(dim=1).median())
            distances = (found - earlier).norm(dim=1).nan_to_num(math.inf)
            relative, row = (distances / sizes).nan_to_num(0, math.inf).max(0)
            name = f"{key} of {self.names[int(row)]}" if key else self.names[int(row)]
            shift = reading.state if key else reading.weights
            if key != "step" and float(relative) > float(shift.get("relative", 0)):
                shift.update(what=name, relative=float(relative))
        for old, new in zip(last.groups, now.groups, strict=False):
            before, after = _numbers_in(old), _numbers_in(new)
            changed = (key for key, each in before.items() if after.get(key, each) != each)
            reading.settings += [(key, before[key], after[key]) for key in changed]
        del reading.settings[_MOST_SETTINGS:]


def _on_host(elements: Elements) -> Elements:
    return {key: each.cpu() for key, each in elements.items()}
