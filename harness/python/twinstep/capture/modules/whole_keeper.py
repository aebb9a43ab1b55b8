"""Keeps a copy of all that crosses the boundaries of a pass's modules."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .taps import Arguments, Call, Keeper, Receiver, Taps, boundary, kept

_SHARE_OF_FREE_DISK = 1 / 8  # for one pass's values; their gradients take about as much again


class WholeKeeper(Keeper):
    def __init__(self, taps: Taps, notices: set[str]) -> None:
        self.taps, self._notices = taps, notices
        self._most_bytes = _SHARE_OF_FREE_DISK * shutil.disk_usage(tempfile.gettempdir()).free
        self._copies = WeakIdKeyDictionary()

    def enter(
        self, call: Call, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]
    ) -> None:
        self._keep(call, inputs)

    def leave(self, call: Call, arguments: Arguments, output: object) -> None:
        self._keep(call, boundary(output, "out"))

    def choose(self, call: Call, indices: torch.Tensor) -> None:
        call.choices.append(kept(indices))

    def _keep(self, call: Call, tensors: Mapping[str, torch.Tensor]) -> None:
        for key, tensor in tensors.items():
            version, copy = self._copies.get(tensor, (None, None))
            if version != tensor._version:
                self.taps.bytes += tensor.nbytes
                if self.taps.bytes > self._most_bytes:
                    self._notices.add(
                        "the disk is too small for some modules' taps; set TMPDIR to a larger one"
                    )
                    call.blurred = True
                    continue
                _, copy = self._copies[tensor] = tensor._version, kept(tensor)
            call.values[key] = copy

    def receive(self, gradient: torch.Tensor, receivers: Sequence[Receiver]) -> None:
        copy = kept(gradient)
        for call, key, dtype in receivers:
            if dtype is None:
                call.gradients[key].append(copy)
            else:
                own = copy if dtype == copy.dtype else kept(copy.to(dtype))
                call.parameter_gradients.setdefault(key, []).append(own)
