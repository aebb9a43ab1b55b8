"""SwiGLU in Triton, for train_on_gpu.py. Its backward overwrites the forward's inputs."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch.autograd.function import FunctionCtx

BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _forward(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, size: int, block: tl.constexpr
) -> None:
    at = tl.program_id(0) * block + tl.arange(0, block)
    g, u = tl.load(gate + at, at < size).to(tl.float32), tl.load(up + at, at < size).to(tl.float32)
    tl.store(out + at, g * tl.sigmoid(g) * u, at < size)


@triton.jit  # type: ignore[untyped-decorator]
def _backward(
    gate: tl.tensor,
    up: tl.tensor,
    d_out: tl.tensor,
    size: int,
    block: tl.constexpr,
    broken: tl.constexpr,
) -> None:
    at = tl.program_id(0) * block + tl.arange(0, block)
    g, u = tl.load(gate + at, at < size).to(tl.float32), tl.load(up + at, at < size).to(tl.float32)
    d, sigmoid = tl.load(d_out + at, at < size).to(tl.float32), tl.sigmoid(g)
    slope = sigmoid if broken else sigmoid * (1 + g * (1 - sigmoid))
    tl.store(gate + at, d * u * slope, at < size)
    tl.store(up + at, d * g * sigmoid, at < size)


class SwiGlu(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: FunctionCtx, gate: torch.Tensor, up: torch.Tensor, broken: bool
    ) -> torch.Tensor:
        out = torch.empty_like(gate)
        _forward[triton.cdiv(out.numel(), BLOCK),](gate, up, out, out.numel(), BLOCK)
        context.save_for_backward(gate, up)
        context.broken = broken
        return out

    @staticmethod
    def backward(context: FunctionCtx, d_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (gate, up), size = context.saved_tensors, d_out.numel()
        kernel = _backward[triton.cdiv(size, BLOCK),]
        kernel(gate, up, d_out.contiguous(), size, BLOCK, context.broken)
        return gate, up, None


def _mlp(mlp: torch.nn.Module, broken: bool, x: torch.Tensor) -> torch.Tensor:
    return mlp.down_proj(SwiGlu.apply(mlp.gate_proj(x), mlp.up_proj(x), broken))


def patch(model: torch.nn.Module, broken: bool) -> None:
    for layer in model.model.layers:
        layer.mlp.forward = partial(_mlp, layer.mlp, broken)
