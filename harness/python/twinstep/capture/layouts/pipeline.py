"""Presents the stages of torch.distributed.pipelining as one model, and their passes as one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...support import models
from ...support.draws import Draws
from ..evidence import Backward
from .layout import Layout


class Stages(torch.nn.ModuleDict):  # type: ignore[misc]
    """Its modules are stage0, stage1, ... A rank has only its own, and the twin has all."""

    def __init__(self, stages: Mapping[int, torch.nn.Module]) -> None:
        super().__init__({f"stage{index}": stages[index] for index in sorted(stages)})
        self.keywords: dict[str, Collection[str]] = {}  # that each stage is called with

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for name, stage in self.items():
            own = {key: kwargs[key] for key in self.keywords.get(name, ()) if key in kwargs}
            output = stage(*args, **own)
            args = tuple(output) if isinstance(output, tuple | list) else (output,)
        return output


def pipeline_layout(stepped: Collection[torch.Tensor]) -> Layout | None:
    """If the tensors belong to stages."""
    every = models.instances_of("torch.distributed.pipelining.stage", "_PipelineStageBase")
    wanted = set(stepped)
    stages = [each for each in every if wanted & set(each.submod.parameters())]
    if not stages:
        return None
    modules = {
        each.stage_index: each.submod.module if models.is_ddp(each.submod) else each.submod
        for each in stages
    }
    return Layout(Stages(modules), ways={"pipeline stages": stages[0].num_stages}, stages=stages)


def joined(backwards: Sequence[Backward], stages: int, twin: Stages | None) -> list[Backward]:
    """One pipeline's backward passes, as passes of the whole model. Every schedule takes the
    micro-batches in the same order on each stage. Empty if they do not line up."""
    by_stage = [
        [each for each in backwards if [use.module for use in each.uses] == [f"stage{index}"]]
        for index in range(stages)
    ]
    if any(len(each) * stages != len(backwards) for each in by_stage):
        return []
    whole = []
    for chain in zip(*by_stage, strict=True):
        uses = [each.uses[0] for each in chain]
        if twin is not None:
            twin.keywords = {use.module: list(use.kwargs) for use in uses}
        use = replace(
            uses[-1],
            module="",
            args=uses[0].args,
            kwargs={key: value for use in uses for key, value in use.kwargs.items()},
            named=uses[0].named,
            buffers={
                f"{use.module}.{key}": one for use in uses for key, one in use.buffers.items()
            },
            modes=uses[0].modes[:1],
            derived=False,
            choices=[each for use in uses for each in use.choices],
            draws=Draws(
                [each for use in uses for each in use.draws.drawn],
                hidden=any(use.draws.hidden or use.draws.states for use in uses),
            ),
        )
        narrow = [each.product_dtype for each in chain if each.product_dtype in models.NARROW]
        whole.append(replace(chain[-1], uses=[use], product_dtype=[*narrow, torch.float32][0]))
    return whole
