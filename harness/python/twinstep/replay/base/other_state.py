"""What base takes from head beside the trained weights."""

import gc
from collections.abc import Mapping
from pathlib import Path

import torch

from .buffers import buffers_file
from .matching import Matching, nearest_name


def take_other_state(
    model: torch.nn.Module, matching: Matching, weights: Mapping[str, torch.Tensor], handover: Path
) -> None:
    """Where the two begin from different weights, what was made along with those is head's
    too: saved buffers, and a frozen copy of the model. Otherwise a difference is a finding."""
    theirs: dict[torch.Tensor, torch.Tensor] = {
        each: matching.to_base(each, weights) for each in matching.tensors
    }
    if all(each.detach().cpu().to(one.dtype).equal(one) for each, one in theirs.items()):
        return
    own = list(model.parameters())
    for other in (each for each in gc.get_objects() if type(each) is type(model)):
        copies = list(other.parameters())
        if other is not model and len(copies) == len(own) and all(map(_equal, copies, own)):
            for copy, each in zip(copies, own, strict=True):
                if copy is not each and each in theirs:
                    copy.data.copy_(theirs[each])
    buffers = torch.load(buffers_file(handover, None))
    for name, each in model.named_buffers():
        found = buffers.get(nearest_name(name, list(buffers)))
        if found is not None and found.shape == each.shape and each.is_floating_point():
            each.copy_(found)


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(a.shape == b.shape and a.device == b.device and a.equal(b.to(a.dtype)))
