"""Turns what the ranks saw of a step into what one unsharded trainer would have seen."""

import math
import pickle
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ...support.ranks import from_every_rank, own_rank
from ..changes import Change
from ..options import CannotRecord, CannotSample
from ..sampling.shards import join_shards
from ..shares import Share, gather_shares, with_different_data
from ..step import Step, TensorUpdate
from .exchange import Difference, exchange
from .layout import Layout
from .parts import CutPart, FlatPart
from .pipeline import Stages
from .twin import on_disk, place, skeleton


@dataclass(frozen=True)
class _Tensor:
    """What a rank tells the others of a tensor, once."""

    names: list[str]
    trained: bool
    requires_grad: bool
    shards: int
    managed: bool


@dataclass(frozen=True)
class _Account:
    """What a rank tells of a step, beside tensors. All is by name."""

    updates: dict[str, TensorUpdate]
    clippings: list[dict[str, Any]]
    changes: dict[str, list[tuple[Change, bool]]]
    update_obstacle: str
    left_out: set[str]
    narrow: set[str]


class Gatherer:
    """Every rank makes one, and calls it for each step. Only the leaders get the tensors."""

    def __init__(
        self,
        layout: Layout,
        stepped: Collection[torch.Tensor],
        sampled: bool,
        leaders: Collection[int],
    ) -> None:
        self._layout, self._leaders, self._first = layout, leaders, True
        named, wanted = layout.named_parts(), set(stepped)
        self._parts = {names[0]: part for part, names in named.items()}
        self._own = {name: part.held for name, part in self._parts.items() if part.held in wanted}
        told = from_every_rank(
            (
                layout.sharded,
                {
                    names[0]: _Tensor(
                        names,
                        part.held in wanted,
                        part.held.requires_grad,
                        part.shards,
                        part.managed,
                    )
                    for part, names in named.items()
                },
            )
        )
        #: A leader makes a whole model of the parts. Those of a sample are joined in place.
        self._sharded = any(sharded for sharded, _ in told) and not sampled
        self._ranks = len(told)
        self._tensors: dict[str, _Tensor] = {
            name: each for _, tensors in reversed(told) for name, each in tensors.items()
        }
        self._holders = {name: sum(name in each for _, each in told) for name in self._tensors}
        self._ambiguity = ""
        self._obstacle = layout.obstacle
        #: What the writer is to take for the model, and for its trained tensors by name.
        self.model = self._twin() if self._sharded else layout.model
        own = {name: each for name, each in self.model.named_parameters() if each in wanted}
        self.trained = {} if self._sharded else self._own if layout.sharded else own

    def _twin(self) -> torch.nn.Module:
        if not self._layout.stages:
            return skeleton(self._layout.model)
        own: dict[int, bytes] = {}
        for name, stage in self._layout.model.items():
            try:
                own[int(name.removeprefix("stage"))] = pickle.dumps(skeleton(stage))
            except Exception:  # pickling runs the user's code
                own[int(name.removeprefix("stage"))] = b""
        stages = {index: each for told in from_every_rank(own) for index, each in told.items()}
        if not all(stages.values()):
            self._obstacle = "a stage cannot be pickled, and so not rebuilt; give a base to decide"
        return Stages(
            {i: pickle.loads(each) if each else torch.nn.Module() for i, each in stages.items()}
        )

    def gather(self, step: Step) -> tuple[Step, list[Share]]:
        """The shares are those of the ranks, or pipelines, that hold different data."""
        layout = self._layout
        if step.sample is not None:
            if layout.ways.keys() - {"DDP", "FSDP2"} or (self._ranks > 1 and not layout.averages):
                raise CannotSample("its ranks are not those of DDP or FSDP2")
            step.updated = {each: step.copies.weights(each, each) for each in self.trained.values()}
            if layout.sharded:
                join_shards(step, self._own)
        shares = gather_shares(step, layout, self._own if self._sharded else self.trained)
        if self._sharded:
            shares = with_different_data(shares, self.model if layout.stages else None)
        reduced = len(shares) == 1 or layout.averages
        shares = [replace(each, reduced=reduced and not layout.stages) for each in shares]
        if not (reduced or step.has_unclipped or layout.ways.keys() & {"FSDP2", "FSDP1"}):
            step.raw = {}  # which is this rank's alone, until the script reduces it
        if self._ranks > 1 or self._sharded:
            step = self._gather_tensors(step)
            step.layout |= {"data_ranks": [each.rank for each in shares]}
        step.compute_format = layout.compute
        step.reduce_format, step.ambiguity = layout.reduce, self._ambiguity
        step.obstacle = self._ambiguity or self._obstacle
        self._first = False
        return step, shares

    def _gather_tensors(self, step: Step) -> Step:
        accounts = from_every_rank(self._account_of(step))
        wholes: dict[str, dict[str, torch.Tensor]] = {}

        def keep(name: str, kind: str, whole: torch.Tensor) -> None:
            wholes.setdefault(kind, {})[name] = on_disk(whole)

        offered = self._offered(step, accounts)
        differences = exchange(self._parts, offered, keep if self._sharded else None, self._leaders)
        if self._sharded and own_rank() in self._leaders:
            step = self._whole_step(step, accounts, wholes)
        step.layout = {
            "ways": self._layout.ways,
            "dimensions": self._layout.dimensions,
            "copies": {
                name: self._holders[name] // each.shards
                for name, each in self._tensors.items()
                if each.trained and self._holders[name] > each.shards and self._sharded
            },
            "replicas": [asdict(each) for each in self._meant_to_be_equal(differences)],
        }
        return step

    def _meant_to_be_equal(self, differences: Sequence[Difference]) -> Sequence[Difference]:
        for each in differences if self._first else ():
            if each.kind == "weights" and not self._tensors[each.tensor].managed:
                self._ambiguity = (
                    f"the ranks hold different weights in {each.tensor}: under data parallelism "
                    "that is a bug, and a tensor that is cut by hand must be a DTensor to be judged"
                )
        return () if self._ambiguity else differences

    def _account_of(self, step: Step) -> _Account:
        def names_of(held: Collection[torch.Tensor]) -> list[str]:
            chosen = set(held)
            return [name for name, each in self._own.items() if each in chosen]

        updates, obstacle = {}, step.update_obstacle
        for name, held in self._own.items():
            if (found := step.updates.get(held)) is not None:
                settings = found.settings
                if settings["name"] == "adafactor" and isinstance(
                    self._parts[name], FlatPart | CutPart
                ):
                    settings = {"name": "other", "lr": settings["lr"]}
                if found.mixes_elements and isinstance(self._parts[name], FlatPart | CutPart):
                    obstacle = (
                        f"{found.description} takes norms or products of flat shards; give a base"
                    )
                updates[name] = TensorUpdate(
                    None, found.description, settings, found.updates_before, None, None, {}
                )
        return _Account(
            updates,
            [each | {"parameters": names_of(each["parameters"])} for each in step.clippings],
            {
                name: step.changes[held]
                for name, held in self._own.items()
                if step.changes.get(held)
            },
            obstacle,
            {
                name
                for name, part in self._parts.items()
                if name not in self._own and part.held.requires_grad and part.held.grad is not None
            },
            set(names_of(step.narrow_updates)),
        )

    def _offered(
        self, step: Step, accounts: Sequence[_Account]
    ) -> dict[str, dict[str, torch.Tensor]]:
        """This rank's parts, by name and kind."""
        offered: dict[str, dict[str, torch.Tensor]] = {}
        for name, part in self._parts.items():
            held = part.held
            if name not in self._own:
                if self._first and self._sharded:
                    offered[name] = {"weights": held.detach()}
                continue
            found = step.updates.get(held)
            kinds = {
                "weights": held.detach() if found is None else found.weights,
                "raw_grad": step.raw.get(held),
                "grad": step.gradient.get(held, held.grad),
                "applied_grad": None if found is None else found.applied,
                "updated": held.detach(),
                "working": part.working and part.working.held.detach(),
            }
            if step.sample is not None:
                kinds |= _sampled_kinds(step, held)
            if self._sharded:
                kinds["shard"] = torch.full_like(held.detach(), own_rank(), dtype=torch.float16)
                kinds["carried"] = step.carried.get(held)
            if self._sharded and found is not None and not any(e.update_obstacle for e in accounts):
                kinds |= found.replays
            if (
                self._sharded
                and found is not None
                and accounts[own_rank()].updates[name].settings["name"] != "other"
            ):
                kinds |= found.slots_after
                before = found.slots_before if self._first else {}
                kinds |= {f"{slot}_before": each for slot, each in before.items()}
            offered[name] = {kind: each for kind, each in kinds.items() if each is not None}
        return offered

    def _whole_step(
        self,
        step: Step,
        accounts: Sequence[_Account],
        wholes: Mapping[str, Mapping[str, torch.Tensor]],
    ) -> Step:
        if self._first:
            self._fill_twin(wholes["weights"])
        tensors = dict(self.model.named_parameters(remove_duplicate=False))
        for name, each in self.trained.items():
            each.data = wholes["updated"][name]
        for name in set().union(*(each.left_out for each in accounts)):
            tensors[name].grad = tensors[name].detach()  # any, to say that it has one

        def by_tensor(kind: str) -> dict[torch.Tensor, torch.Tensor]:
            return {tensors[name]: each for name, each in wholes.get(kind, {}).items()}

        def slots(name: str, suffix: str) -> dict[str, torch.Tensor]:
            kinds = {slot: wholes.get(slot + suffix, {}) for slot in ("m", "v", "v_row", "v_col")}
            return {slot: each[name] for slot, each in kinds.items() if name in each}

        updates = {}
        for name, each in self.trained.items():
            # A rank whose shard is empty has counted no update.
            told = [one.updates[name] for one in accounts if name in one.updates]
            if told:
                updates[each] = replace(
                    max(told, key=lambda one: one.updates_before),
                    weights=wholes["weights"][name],
                    applied=wholes.get("applied_grad", {}).get(name),
                    slots_before=slots(name, "_before"),
                    slots_after=slots(name, ""),
                    replays={
                        kind: of[name]
                        for kind, of in wholes.items()
                        if kind.endswith("_change") and name in of
                    },
                )
        if not updates:
            raise CannotRecord("the optimizer steps no tensor of the sharded model")
        return replace(
            step,
            raw=by_tensor("raw_grad"),
            gradient=by_tensor("grad"),
            shards=by_tensor("shard"),
            working=by_tensor("working"),
            updates=updates,
            clippings=_merged([each.clippings for each in accounts], tensors),
            carried=by_tensor("carried"),
            changes={
                tensors[name]: own
                for each in reversed(accounts)
                for name, own in each.changes.items()
            },
            update_obstacle=max(each.update_obstacle for each in accounts),
            narrow_updates={tensors[name] for each in accounts for name in each.narrow},
            stepped_twice=set(),
            on_twin=True,
        )

    def _fill_twin(self, weights: Mapping[str, torch.Tensor]) -> None:
        for name, each in self._tensors.items():
            value, compute = weights[name], self._layout.compute
            if not each.trained and compute is not None and value.dtype == torch.float32:
                value = on_disk(value.to(compute))
            parameter = torch.nn.Parameter(value, each.requires_grad or each.trained)
            for one in each.names:
                place(self.model, one, parameter)
        chosen = {one for each in self._tensors.values() if each.trained for one in each.names}
        first_names = {self.model.get_parameter(name): name for name in self._tensors}
        self.trained.update(
            {
                first_names[each]: each
                for name, each in self.model.named_parameters()
                if name in chosen
            }
        )


def _sampled_kinds(step: Step, held: torch.Tensor) -> dict[str, torch.Tensor | None]:
    """Replicas are compared at the sampled elements."""
    now = step.updated[held]
    gradients = {"raw_grad": step.raw.get(held), "grad": step.gradient.get(held)}
    return {
        "weights": step.updates[held].weights if held in step.updates else now,
        "updated": now,
    } | {
        kind: None if each is None else step.copies.elements(held, each)
        for kind, each in gradients.items()
    }


def _merged(
    clippings: Sequence[Sequence[dict[str, Any]]], tensors: Mapping[str, torch.Tensor]
) -> list[dict[str, Any]]:
    """The ranks' calls of a clipping function, as one call each. A rank has seen only its part, so
    the norm that it used is judged against the whole."""
    merged = []
    for number, first in enumerate(clippings[0]):
        calls = [each[number] for each in clippings if number < len(each)]
        names = dict.fromkeys(name for each in calls for name in each["parameters"])
        judged = first.get("complete", False) and math.isfinite(first.get("max_norm", math.inf))
        merged.append(
            first | {"parameters": [tensors[name] for name in names], "given_norm": judged}
        )
    return merged
