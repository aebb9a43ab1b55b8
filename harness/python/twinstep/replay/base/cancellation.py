"""Shows what an optimizer makes of a sum that cancels.

Where g + decay * w or Lion's momentum is near zero, a rounding of its terms decides a whole step.
Another correct implementation rounds otherwise, and a few noise runs would seldom meet that.
"""

import torch
from torch._ops import OpOverload

from ...support.operators import Arguments, Keywords, Mode, floats_in, name_of, written_by
from ..arithmetic import is_weight

_SUMS = ("add", "lerp")  # not `sub`: a difference of weights is meant to be small beside them


class Cancellation(Mode):
    """Adds to a + b the share `error` of what has cancelled in it, max(|a| - |a + b|, 0)."""

    def __init__(self, error: float) -> None:
        super().__init__()
        self._error = error

    def call(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        if name_of(func).removeprefix("_foreach_").removesuffix("_") not in _SUMS:
            return func(*args, **kwargs)
        sizes = [each.abs() for each in floats_in(args[0])]
        result = func(*args, **kwargs)
        sums = written_by(func, args, kwargs) or floats_in(result)
        for total, size in zip(sums, sizes, strict=False):
            if size.layout == torch.strided and not is_weight(total):
                cancelled = (size - total.abs()).clamp_min(0).nan_to_num(0, 0)
                total.add_(cancelled, alpha=self._error)
        return result
