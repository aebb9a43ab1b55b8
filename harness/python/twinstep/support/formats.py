"""What number formats can resolve."""

import random

import torch

# Moving one element in this many to a neighbouring number errs as much as one rounding of all.
_NUDGED_ONE_IN = 8


def roundoff(dtype: torch.dtype) -> float:
    """Of a short chain of fp32 operations whose result is rounded to `dtype`."""
    return max(float(torch.finfo(dtype).eps) / 2, 2**-20)


def nudged(tensor: torch.Tensor, dtype: torch.dtype, seed: float) -> torch.Tensor:
    """With the error of one more rounding to that format."""
    drawn = bytearray(random.Random(seed).randbytes(tensor.numel() + 1))
    draws = torch.frombuffer(drawn, dtype=torch.uint8)[1:].view(tensor.shape) % (2 * _NUDGED_ONE_IN)
    signs = (draws == 0).float().sub_((draws == 1).float()).to(tensor.device)
    return tensor.addcmul(tensor, signs, value=0.75 * torch.finfo(dtype).eps).to(tensor.dtype)


def uses_tf32(model: torch.nn.Module) -> bool:
    return next(model.parameters()).is_cuda and allows_tf32(model)


def allows_tf32(model: torch.nn.Module) -> bool:
    """On a GPU. cuDNN's convolutions and recurrent layers do by default, and products do not."""
    cudnn = torch.backends.cudnn
    settings = [torch.backends.cuda.matmul]
    for name, kind in (("conv", torch.nn.modules.conv._ConvNd), ("rnn", torch.nn.RNNBase)):
        if any(isinstance(each, kind) for each in model.modules()):
            settings.append(getattr(cudnn, name) if hasattr(cudnn, "conv") else cudnn)
    # From PyTorch 2.9 on, reading the old flag raises once the new one has been set.
    return any(
        each.fp32_precision == "tf32" if hasattr(cudnn, "conv") else each.allow_tf32
        for each in settings
    )


def product_roundoff(working: torch.dtype, model: torch.nn.Module) -> float:
    """TF32 has the digits of fp16."""
    return max(roundoff(working), roundoff(torch.float16) * uses_tf32(model))
