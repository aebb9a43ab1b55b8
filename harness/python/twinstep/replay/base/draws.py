"""Gives base what head drew: within a pass example by example, and elsewhere line by line."""

import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from ...capture.passes import Pass
from ...support import models
from ...support.call_sites import is_initialising
from ...support.documents import Place, layout_of
from ...support.draws import Draw, Draws, Giver, OtherDraws, kept_draw
from ...support.ranks import own_rank, world_size
from ..draws import Move, moving_giver
from .examples import text_batch
from .samples import read_all

Examples = list[tuple[torch.Tensor, Draws, Place]]


def _examples_in(named: Mapping[str, object]) -> Iterator[tuple[torch.Tensor, Place]]:
    """Each document's tokens, or else each row of the first argument."""
    if (batch := text_batch(named)) is not None:
        layout = layout_of(batch)
        rows, length = layout.ids.shape
        for row, positions in layout.spans():
            yield layout.ids[row, positions], Place(rows, length, row, positions)
    elif (first := next((each for _, each in models.tensors_in(named)), None)) is not None:
        for row, values in enumerate(first := torch.atleast_1d(first.detach().cpu())):
            yield values.flatten(), Place(len(first), -1, row)


def _pass_file(folder: Path, step: int, rank: int) -> Path:
    return folder / f"draws-{step}-{rank}.pickle"


def keep_pass_draws(current: Pass, folder: Path, step: int) -> None:
    if current.draws.drawn:
        with _pass_file(folder, step, own_rank()).open("ab") as file:
            examples = [(values, current.draws, at) for values, at in _examples_in(current.named)]
            pickle.dump((current.has_gradient, examples), file)


def _is_of_the_loop(draw: Draw) -> bool:
    """A script that keeps a generator has seen to its data. samples.py hands over samples."""
    is_sample = draw.kind.startswith("multinomial")
    return draw.generator is None and not is_sample and not is_initialising()


def _loop_file(folder: Path) -> Path:
    return folder / f"draws-of-rank-{own_rank()}-of-{world_size()}.pickle"


def keep_loop_draw(draw: Draw, folder: Path) -> None:
    if _is_of_the_loop(draw):
        with _loop_file(folder).open("ab") as file:
            pickle.dump(kept_draw(draw), file)


class SideStream:
    """Within passes, the global generator is another one. So the data that a script draws does not
    depend on how many masks its passes have drawn."""

    def __init__(self) -> None:
        self._other: torch.Tensor | None = None
        self._inside = False

    def follow(self, inside: bool) -> None:
        if inside == self._inside:
            return
        self._inside = inside
        if self._other is None:
            self._other = torch.Generator().manual_seed(1 + own_rank()).get_state()
        other, self._other = self._other, torch.get_rng_state()
        torch.set_rng_state(other)


class HeadDraws:
    def __init__(self, folder: Path, ranks: Sequence[int]) -> None:
        """`ranks` are those of head that held different data."""
        self.excuse = ""  # for a disagreement in this step
        self._folder, self._ranks = folder, ranks
        self._examples: dict[bool, Examples] = {}  # by whether their pass had gradients
        self._givers: list[Giver] = []
        self._giving: Giver | None = None
        self._lines: dict[tuple[str, str], deque[torch.Tensor]] | None = None
        self._visits: Counter[tuple[str, str]] = Counter()  # to each line, since the last backward

    def begin_step(self, step: int) -> None:
        self.excuse, self._givers, self._examples = "", [], {False: [], True: []}
        for rank in self._ranks:
            for has_gradient, examples in read_all(_pass_file(self._folder, step, rank)):
                self._examples[has_gradient] += examples

    def after_backward(self) -> None:
        self._visits.clear()

    def begin_pass(self, current: Pass) -> None:
        """Each of its examples takes the nearest of head's that is still free."""
        moves, free = [], self._examples[current.has_gradient]
        for values, target in _examples_in(current.named) if free else ():
            distances = {
                number: float((theirs.double() - values.double()).norm())
                for number, (theirs, _, _) in enumerate(free)
                if theirs.shape == values.shape
            }
            nearest = min(distances, key=distances.__getitem__, default=None)
            size = float(values.double().norm()) * values.is_floating_point()
            if nearest is not None and distances[nearest] <= size / 16:  # far beyond any rounding
                _, draws, source = free.pop(nearest)
                moves.append(Move(draws, source, target))
        self._giving = moving_giver(moves, same_code=False) if moves else None
        self._givers += [self._giving] if self._giving and current.has_gradient else []
        if any(move.draws.states and move.source.rows != move.target.rows for move in moves):
            self._miss(OtherDraws("Python draws numbers for each batch, and the batches differ"))

    def end_pass(self) -> None:
        giver, self._giving = self._giving, None
        try:
            if giver is not None:
                giver.end_forward()
        except OtherDraws as error:
            self._miss(error)

    def within_pass(self, draw: Draw) -> torch.Tensor | None:
        """Forward, or recomputed in backward."""
        for giver in [self._giving] if self._giving else reversed(self._givers):
            try:
                if (values := giver(draw)) is not None:
                    return values
            except OtherDraws as error:
                self._miss(error)
                self.end_pass()
        return None

    def _miss(self, error: OtherDraws) -> None:
        self.excuse = self.excuse or (
            f"base could not be given head's random numbers ({error}); split the batch alike in "
            "both, or set the rates to 0"
        )

    def in_the_loop(self, draw: Draw) -> torch.Tensor | None:
        """The next numbers that head drew on the same line, in whatever batches."""
        if not _is_of_the_loop(draw):
            return None
        if self._lines is None:
            self._lines = defaultdict(deque)
            for each in read_all(_loop_file(self._folder)):
                self._lines[each.kind, each.site].append(each.values.flatten())
        line = draw.kind, draw.site
        waiting, wanted = self._lines[line], draw.values.numel()
        if not 0 < wanted <= sum(map(len, waiting)):
            return None
        self._visits[line] += 1
        if self._visits[line] > 1 and len(waiting[0]) != wanted:
            self._miss(
                OtherDraws("one line draws several times for a batch, and the batches differ")
            )
        taken: list[torch.Tensor] = []
        while sum(map(len, taken)) < wanted:
            taken.append(waiting.popleft())
        values = torch.cat(taken)
        if len(values) > wanted:
            waiting.appendleft(values[wanted:])
        return values[:wanted].view(draw.values.shape)
