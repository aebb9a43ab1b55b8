"""Gives a pass the draws that its examples had in other batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..support.documents import Place
from ..support.draws import Draw, Draws, Giver, OtherDraws, require_same_kind


@dataclass(frozen=True)
class Move:
    """An example's draws, from where the subject had it to where a replay has it."""

    draws: Draws
    source: Place
    target: Place


def _by_rows(values: torch.Tensor, rows: int, dimensions: int) -> torch.Tensor:
    """[rows, ...], also from [rows * length, ...] and [rows * heads, ...]."""
    if len(values) % rows:
        raise OtherDraws("its random numbers are not drawn example by example")
    return values if values.dim() == dimensions else values.unflatten(0, (rows, -1))


def _move(move: Move, recorded: torch.Tensor, values: torch.Tensor) -> None:
    source, target = move.source, move.target
    if recorded.dim() != values.dim():
        raise OtherDraws("its random numbers have another shape than the subject's")
    plain = (len(recorded), len(values)) == (source.rows, target.rows)
    had, wanted = (
        _by_rows(tensor, place.rows, values.dim() + (not plain))[place.row]
        for tensor, place in ((recorded, source), (values, target))
    )
    # One index for each dimension of an example's draw, shaped to broadcast against the others.
    taken, put = [], []
    for dim, sizes in enumerate(zip(had.shape, wanted.shape, strict=True)):
        is_width = had.dim() == 2 and dim == 1 and sizes[0] == sizes[1]  # of (length, width)
        if sizes == (source.length, target.length) and not is_width:
            indices = source.positions, target.positions
        elif sizes[0] == sizes[1]:
            indices = (torch.arange(sizes[0]),) * 2
        else:
            raise OtherDraws("its random numbers have another shape than the subject's")
        shape = [-1 if each == dim else 1 for each in range(had.dim())]
        taken.append(indices[0].view(shape))  # type: ignore[union-attr]
        put.append(indices[1].view(shape))  # type: ignore[union-attr]
    wanted[tuple(put)] = had[tuple(taken)].to(wanted.dtype)


def _stays(move: Move) -> bool:
    source, target = move.source, move.target
    if (source.rows, source.length, source.row) != (target.rows, target.length, target.row):
        return False
    if source.positions is None or target.positions is None:
        return source.positions is target.positions
    return bool(source.positions.equal(target.positions))


def moving_giver(moves: Sequence[Move], same_code: bool) -> Giver:
    """Padding keeps what the replay draws itself."""
    count = len(moves[0].draws.drawn)
    is_same_batch = all(move.draws is moves[0].draws and _stays(move) for move in moves)

    def values_for(number: int, draw: Draw) -> torch.Tensor:
        if any(len(move.draws.drawn) != count for move in moves):
            raise OtherDraws("the subject's passes draw different amounts of random numbers")
        values, recorded = draw.values.cpu().clone(), [m.draws.drawn[number] for m in moves]
        for each in recorded:
            require_same_kind(each, draw, same_code)
        first = recorded[0].values
        if is_same_batch and first.shape == values.shape:  # in any layout: an RNN's is time first
            return first.to(values.dtype)
        if first.numel() == 1 == values.numel() and (first.dim() == 0 or moves[0].source.rows > 1):
            if not all(each.values.equal(first) for each in recorded):
                raise OtherDraws("a number is drawn for each batch, and the batches differ")
            return first
        for move, each in zip(moves, recorded, strict=True):
            _move(move, torch.atleast_1d(each.values), torch.atleast_1d(values))
        return values

    return Giver(count, values_for)
