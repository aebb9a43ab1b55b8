"""Finds out how this rank's model is spread: by FSDP, DTensors, pipeline stages, ZeRO or DDP."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ...support import models
from ..options import CannotRecord
from .parts import CutPart, FlatPart, Part, Place, is_on_mesh

_SEQUENCE_DIMENSIONS = ("cp", "sp", "context")


@dataclass
class Layout:
    model: torch.nn.Module
    parts: dict[Place, Part] = field(default_factory=dict)
    #: Each way of spreading that is in use, with the number of ranks or stages.
    ways: dict[str, int] = field(default_factory=dict)
    #: The sizes of the named dimensions of its meshes.
    dimensions: dict[str, int] = field(default_factory=dict)
    #: The ranks that compute this rank's passes with it, and so should have the same inputs.
    peers: set[int] = field(default_factory=set)
    averages: bool = False  # backward itself takes the mean over the ranks that hold other data
    compute: torch.dtype | None = None  # the 16-bit format that the weights are cast to for a pass
    reduce: torch.dtype | None = None  # and that in which gradients travel
    stages: Sequence[Any] = ()
    obstacle: str = ""  # to judging a gradient without a base

    @property
    def sharded(self) -> bool:
        return bool(self.ways.keys() - {"DDP"})

    def add(self, part: Part, places: Iterable[Place]) -> None:
        for place in places:
            part.places.append(place)
            self.parts[place] = part

    def note_formats(self, compute: torch.dtype | None, reduce: torch.dtype | None) -> None:
        self.compute = compute if compute in models.NARROW else self.compute
        self.reduce = reduce if reduce in models.NARROW else self.reduce

    def named_parts(self) -> dict[Part, list[str]]:
        """Each with all its names, which leave out the wrappers."""
        by_module: dict[torch.nn.Module, dict[str, Part]] = {}
        for (module, key), part in self.parts.items():
            by_module.setdefault(module, {})[key] = part
        names: dict[Part, list[str]] = {}
        for path, module in self.model.named_modules(remove_duplicate=False):
            for key, part in by_module.get(module, {}).items():
                names.setdefault(part, []).append(models.plain_name(f"{path}.{key}"))
        return names


def complete(layout: Layout, shells: Iterable[torch.nn.Module]) -> Layout:
    """Adds all that ZeRO has not. `shells` are the wrappers that were seen around the model."""
    modules = set(layout.model.modules())
    data_ranks = _add_fsdp2(layout, modules)
    _add_fsdp1(layout, modules)
    _add_tp_plans(layout)
    replicated = _add_ddp(layout, shells)
    parts: dict[torch.Tensor, Part] = {}
    for module in layout.model.modules():
        for key, tensor in module._parameters.items():
            if tensor is None or (module, key) in layout.parts or key == "_flat_param":
                continue
            if hasattr(tensor, "ds_id") or hasattr(tensor, "_hp_mapping"):
                raise CannotRecord("DeepSpeed's engine was not called; call it, and not its module")
            if tensor not in parts:
                parts[tensor] = _part_of(tensor, managed=tensor in replicated)
            layout.add(parts[tensor], [(module, key)])
    _add_meshes(layout, data_ranks)
    return layout


def _part_of(tensor: torch.Tensor, managed: bool = True) -> Part:
    if not is_on_mesh(tensor):
        return Part(tensor, tuple(tensor.shape), managed=managed)
    cuts = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    shards = math.prod(size for size, placement in cuts if not placement.is_replicate())
    return Part(tensor, tuple(tensor.shape), shards=shards, managed=True)


def _add_fsdp2(layout: Layout, modules: set[torch.nn.Module]) -> set[int]:
    """Returns the ranks that it averages over."""
    ranks: set[int] = set()
    for group in models.instances_of(
        "torch.distributed.fsdp._fully_shard._fsdp_param_group", "FSDPParamGroup"
    ):
        for each in group.fsdp_params:
            info = each._module_info
            if info.module not in modules:
                continue
            shared = zip(info.shared_modules, info.shared_param_names, strict=True)
            layout.add(_part_of(each.sharded_param), [(info.module, info.param_name), *shared])
            policy = group.mp_policy
            layout.note_formats(policy.param_dtype, policy.reduce_dtype or policy.param_dtype)
            ranks |= set(each.mesh_info.mesh.mesh.flatten().tolist())
            layout.ways["FSDP2"] = len(ranks)
            layout.averages = getattr(group, "gradient_divide_factor", None) is None
    return ranks


def _add_fsdp1(layout: Layout, modules: set[torch.nn.Module]) -> None:
    for handle in models.instances_of("torch.distributed.fsdp._flat_param", "FlatParamHandle"):
        flat = handle.flat_param
        if flat._param_infos[0].module not in modules:
            continue
        if any(each is not None for each in flat._param_extensions):
            raise CannotRecord("FSDP1 around DTensors cannot be followed; use fully_shard")
        for number, (info, shard) in enumerate(
            zip(flat._param_infos, flat._shard_param_infos, strict=True)
        ):
            own = handle._use_orig_params  # each tensor is then a view of its run
            part = FlatPart(
                flat._params[number] if own else flat,
                tuple(flat._shapes[number]),
                shards=handle.world_size if handle.uses_sharded_strategy else 1,
                managed=True,
                begin_in_held=0 if own else shard.offset_in_shard or 0,
                begin_in_whole=shard.intra_param_start_idx or 0,
                count=shard.numel_in_shard or 0,
                group=handle.process_group,
            )
            layout.add(part, [(info.module, info.param_name)])
        for tied in flat._shared_param_infos:
            first = layout.parts[tied.prim_module, tied.prim_param_name]
            layout.add(first, [(tied.module, tied.param_name)])
        layout.note_formats(handle._fwd_bwd_param_dtype, handle._reduce_dtype)
        layout.ways["FSDP1"], layout.averages = handle.world_size, True


def _add_tp_plans(layout: Layout) -> None:
    """transformers' tensor parallelism, whose pieces are plain tensors in some of its versions."""
    for model in layout.model.modules():
        size = vars(model).get("_tp_size") or 1
        if size == 1 or not hasattr(model, "_device_mesh"):
            continue
        if layout.parts:
            raise CannotRecord("FSDP around transformers' tp_plan cannot be followed; use one")
        if any(map(is_on_mesh, model.parameters())):
            continue
        mesh, parts = model._device_mesh, {}
        for name, tensor in model.named_parameters(remove_duplicate=False):
            if tensor not in parts:
                join = partial(_joined, model, name)
                joined = join(tensor.detach())
                shards = joined.numel() // tensor.numel()
                parts[tensor] = CutPart(
                    tensor, tuple(joined.shape), shards=shards, managed=True, join=join
                )
            path, _, key = name.rpartition(".")
            layout.add(parts[tensor], [(model.get_submodule(path), key)])
        group = mesh.get_group("tp" if mesh.ndim > 1 else None)
        layout.peers |= set(dist.get_process_group_ranks(group)) - {dist.get_rank()}
        layout.dimensions["tp"] = size


def _joined(model: torch.nn.Module, name: str, piece: torch.Tensor) -> torch.Tensor:
    from transformers.integrations.tensor_parallel import gather_state_dict_for_save

    how = model._tp_plan, model._device_mesh, model._tp_size
    return gather_state_dict_for_save({name: piece}, *how)[name]


def _add_ddp(layout: Layout, shells: Iterable[torch.nn.Module]) -> set[torch.Tensor]:
    """Returns the tensors that it keeps equal."""
    replicated: set[torch.Tensor] = set()
    for ddp in filter(models.is_ddp, shells):
        layout.ways["DDP"], layout.averages = ddp.process_group.size(), True
        named = ddp.module.named_parameters()
        replicated |= {each for name, each in named if name not in ddp.parameters_to_ignore}
        for hook, _ in ddp._comm_hooks:
            layout.note_formats(None, models.format_named_in(getattr(hook, "__name__", "")))
    return replicated


def _add_meshes(layout: Layout, data_ranks: set[int]) -> None:
    tensors = [part.held for part in layout.parts.values() if is_on_mesh(part.held)]
    for mesh in {each.device_mesh for each in tensors}:
        root = getattr(mesh, "_root_mesh", None) or mesh
        layout.dimensions |= dict(zip(root.mesh_dim_names or (), root.shape, strict=False))
        for dimension in range(mesh.ndim):
            ranks = set(dist.get_process_group_ranks(mesh.get_group(dimension)))
            layout.peers |= ranks - data_ranks - {dist.get_rank()}
    if layout.peers:
        layout.ways["tensor parallelism"] = len(layout.peers) + 1
        for part in layout.parts.values():  # it leaves those that it does not cut as they are
            part.managed |= not data_ranks
    if any(layout.dimensions.get(each, 1) > 1 for each in _SEQUENCE_DIMENSIONS):
        layout.obstacle = "the ranks share the tokens of a document; give a base to decide"
