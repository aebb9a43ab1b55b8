"""A matrix G [m, n] in a few numbers: L G R^T, where L [8, m] and R [16, n] hold random signs.

Every element counts in each number, and a sketch has about its matrix's norm. It is linear, so the
sketches of micro-batches and ranks add up. That of dy^T x is (dy L^T)^T (x R^T), without a product
of that size. All is in fp64, which neither autocast nor TF32 touches.
"""

import random
from collections.abc import Iterator
from functools import cache

import torch

LEFT, RIGHT = 8, 16
_MOST_UNMIXED = 32  # so few signs may be linearly dependent, and would then hide a direction


@cache
def signs(count: int, size: int, device: torch.device) -> torch.Tensor:
    """[count, size], the same on every rank."""
    if size <= _MOST_UNMIXED:
        return torch.eye(size, dtype=torch.float64, device=device)
    drawn = bytearray(random.Random(f"{count} {size}").randbytes(count * size))
    bits = torch.frombuffer(drawn, dtype=torch.uint8).view(count, size) & 1
    return (2 * bits.to(device, torch.float64) - 1) / count**0.5


def row_chunks(matrix: torch.Tensor, times: int = 1) -> Iterator[tuple[slice, torch.Tensor]]:
    """Whose wide copies stay in a processor's cache, or keep a GPU busy."""
    elements = 1 << 16 if matrix.device.type == "cpu" else 1 << 23
    count = max(times * elements // max(matrix.shape[1], 1), LEFT)
    for begin in range(0, len(matrix), count):
        yield slice(begin, begin + count), matrix[begin : begin + count]


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """Flat. A vector is its own sketch."""
    if tensor.dim() < 2:
        return tensor.to(torch.float64, copy=True).flatten()
    matrix = tensor.flatten(1)
    left = signs(LEFT, len(matrix), matrix.device)
    mixed = left.new_zeros(len(left), matrix.shape[1])
    for rows, chunk in row_chunks(matrix):
        mixed.addmm_(left[:, rows], chunk.double())
    return (mixed @ signs(RIGHT, matrix.shape[1], matrix.device).T).flatten()


def project(rows: torch.Tensor, count: int) -> torch.Tensor:
    """[tokens, n] to [tokens, count], by L or by R."""
    mixing = signs(count, rows.shape[1], rows.device)
    return torch.cat([mixing @ chunk.double().T for _, chunk in row_chunks(rows)], 1).T


def norm_of(tensor: torch.Tensor) -> torch.Tensor:
    """[1] in fp64. Row by row, since a long sum in a narrow format falls short."""
    if tensor.dim() < 2:
        return tensor.double().norm().view(1)
    dtype = torch.float32 if tensor.dtype == torch.float16 else None  # which may overflow
    return torch.linalg.vector_norm(tensor.flatten(1), dim=1, dtype=dtype).double().norm().view(1)
