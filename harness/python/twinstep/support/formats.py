"""What number formats can resolve."""

import torch


def roundoff(dtype: torch.dtype) -> float:
    """Of a short chain of fp32 operations whose result is rounded to `dtype`."""
    return max(float(torch.finfo(dtype).eps) / 2, 2**-20)
