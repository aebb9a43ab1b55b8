"""Says in one sentence why a recording ended early."""

import errno
import traceback
from collections.abc import Collection
from pathlib import Path

import torch

from ..support.causes import disk_need, is_out_of_memory, memory_need
from ..support.ranks import own_rank
from .options import CannotRecord


def message_of(error: Exception, trained: Collection[torch.Tensor], sampled: bool) -> str:
    if isinstance(error, CannotRecord):
        return str(error)
    if is_out_of_memory(error):
        return memory_need([each.numel() for each in trained], sampled)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_need([each.numel() for each in trained], sampled)
    if isinstance(error, OSError):
        return f"the trace could not be written: {error}"
    ours = [
        each
        for each in traceback.extract_tb(error.__traceback__)
        if str(Path(__file__).parents[1]) in each.filename
    ]
    if "gloo" in str(error).lower() and "onnection" in str(error):
        return f"another rank died while rank {own_rank()} was waiting for it"
    place = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}"
    return f"the recorder failed on this loop ({type(error).__name__} at {place}: {error})"
