"""What number formats can resolve."""

import torch


def roundoff(dtype: torch.dtype) -> float:
    """Of a short chain of fp32 operations whose result is rounded to `dtype`."""
    return max(float(torch.finfo(dtype).eps) / 2, 2**-20)


def uses_tf32(model: torch.nn.Module) -> bool:
    matmul = torch.backends.cuda.matmul
    on_gpu = next(model.parameters()).is_cuda
    return bool(on_gpu and (getattr(matmul, "fp32_precision", "") == "tf32" or matmul.allow_tf32))


def product_roundoff(working: torch.dtype, model: torch.nn.Module) -> float:
    """TF32 has the digits of fp16."""
    return max(roundoff(working), roundoff(torch.float16) * uses_tf32(model))
