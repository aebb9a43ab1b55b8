"""Autograd Functions with a hand-written backward pass, which is wrong if `wrong` is set."""

import torch
from torch.nn import functional

SMOOTHING = 0.1


class Swish(torch.autograd.Function):
    """If wrong, it forgets the sigmoid's own derivative."""

    @staticmethod
    def forward(ctx, x, wrong):
        ctx.save_for_backward(x)
        ctx.wrong = wrong
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return grad * (gate if ctx.wrong else gate * (1 + x * (1 - gate))), None


class Dropout(torch.autograd.Function):
    """If wrong, it forgets its mask."""

    @staticmethod
    def forward(ctx, x, rate, wrong):
        mask = torch.rand(x.shape, device=x.device) >= rate
        ctx.save_for_backward(mask)
        ctx.rate, ctx.wrong = rate, wrong
        return x * mask / (1 - rate)

    @staticmethod
    def backward(ctx, grad):
        (mask,) = ctx.saved_tensors
        return (grad if ctx.wrong else grad * mask) / (1 - ctx.rate), None, None


class FusedCrossEntropy(torch.autograd.Function):
    """Computes the gradient with the loss, as Liger's does. If wrong, that lacks the smoothing."""

    @staticmethod
    def forward(ctx, logits, targets, reduction, wrong):
        log_probs = logits.log_softmax(-1)  # (N, C)
        hard = functional.one_hot(targets, logits.shape[-1]).to(logits.dtype)
        soft = hard * (1 - SMOOTHING) + SMOOTHING / logits.shape[-1]
        divisor = len(targets) if reduction == "mean" else 1
        ctx.save_for_backward((log_probs.exp() - (hard if wrong else soft)) / divisor)
        return -(soft * log_probs).sum() / divisor

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None, None, None
