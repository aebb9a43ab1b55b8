"""A law: what a checkpoint computes again changes no buffer."""

from collections.abc import Collection, Iterator, Mapping

import torch

from ...support.call_sites import definition_of
from ...trace.findings import Law
from ..layouts.parts import local


class BufferWatch:
    """For one backward pass. Buffers may change in it for other reasons, as fp8's scales do."""

    def __init__(self, paths: Mapping[torch.nn.Module, str]) -> None:
        self._paths = paths
        self._before = {
            (module, key): local(each).detach().clone()
            for module in paths
            for key, each in module._buffers.items()
            # BatchNorm reads its count only if it has no momentum, and then its means show it.
            if each is not None and each.layout == torch.strided and key != "num_batches_tracked"
        }

    def laws(self, recomputed: Collection[torch.nn.Module]) -> Iterator[Law]:
        changed = [
            (module, key, before, now)
            for (module, key), before in self._before.items()
            if module in recomputed and (now := module._buffers.get(key)) is not None
            if now.shape == before.shape and not local(now).nan_to_num().equal(before.nan_to_num())
        ]
        names = [f"{self._paths[module]}.{key}".lstrip(".") for module, key, _, _ in changed]
        for module, _, before, now in changed[:1]:
            which = ", ".join(names[:2]) + f", and {len(names) - 2} more" * (len(names) > 2)
            yield Law(
                "buffer-updated-twice",
                "gradient",
                "change of a buffer in backward",
                f"a checkpoint runs it again, so it takes in each batch twice: {which}",
                error=float((local(now).double() - before).norm()),
                module=self._paths[module],
                tensor=names[0],
                site=definition_of(module),
            )
