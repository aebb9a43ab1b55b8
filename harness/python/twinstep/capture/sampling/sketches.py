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


def sketch(tensor: torch.Tensor, first: int = 0, length: int | None = None) -> torch.Tensor:
    """Flat. A vector is its own sketch, and stacked matrices count as one. Of a tensor of that
    `length`, this may be the part from `first` on; the parts' sketches add up."""
    tensor = torch.atleast_1d(tensor)
    length = len(tensor) if length is None else length
    if tensor.dim() == 1:
        return torch.nn.functional.pad(tensor.double(), (first, length - first - len(tensor)))
    matrix, rows_each = tensor.flatten(0, -2), tensor.shape[1:-1].numel()
    left = signs(LEFT, length * rows_each, matrix.device)[:, first * rows_each :]
    mixed = left.new_zeros(len(left), matrix.shape[1])
    for rows, chunk in row_chunks(matrix):
        mixed.addmm_(left[:, rows][:, : len(chunk)], chunk.double())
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
    return (
        torch.linalg.vector_norm(tensor.flatten(0, -2), dim=1, dtype=dtype).double().norm().view(1)
    )


def arrival_of(gradient: torch.Tensor) -> torch.Tensor:
    """Its sketch, and then its norm."""
    dense = gradient.detach().to_dense()
    return torch.cat([sketch(dense), norm_of(dense)])
