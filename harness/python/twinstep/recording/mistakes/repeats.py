"""Examples repeat across a loader's workers, across ranks, or in neighbouring steps.

https://github.com/huggingface/finetrainers/issues/394
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import combinations
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import dataloader

from ...capture.shares import Share, same_inputs
from ...replay.base.examples import examples_of
from ...support import models
from ...support.patching import Guard, wrap
from ...trace.findings import Mistake

_SHORTEST = 8  # tokens or numbers, below which two examples may be alike by chance


class WorkerWatch:
    """A sampler may repeat batches on purpose. A stream has none, so there it is the workers."""

    def __init__(self, stack: ExitStack, guard: Guard) -> None:
        self.mistakes: list[Mistake] = []
        self._guard = guard
        self._firsts: WeakKeyDictionary[object, list[list[torch.Tensor]]] = WeakKeyDictionary()
        wrap(stack, dataloader._MultiProcessingDataLoaderIter, "_next_data", self._next_batch)

    def _next_batch(self, original: Callable[..., object], batches: object) -> object:
        batch = original(batches)
        self._guard(self._see, batches, batch)
        return batch

    def _see(self, batches: "dataloader._BaseDataLoaderIter", batch: object) -> None:
        firsts = self._firsts.setdefault(batches, [])
        if len(firsts) == 2 or not isinstance(batches._dataset, torch.utils.data.IterableDataset):
            return
        firsts.append([each.clone() for _, each in models.tensors_in(batch)])
        if len(firsts) < 2 or batches._num_workers < 2 or len(firsts[0]) != len(firsts[1]):
            return
        if any(len(e.unique()) > 1 for e in firsts[0]) and all(map(torch.equal, *firsts)):
            self.mistakes.append(
                Mistake(
                    "examples-repeat",
                    f"the loader's {batches._num_workers} workers give the same batches, so "
                    "examples repeat; split the stream by get_worker_info()",
                )
            )
        firsts[:] = [[], []]


def _examples_in(shares: Sequence[Share]) -> set[tuple[float, ...]]:
    every = examples_of(shares)
    long = (each for each in every if (each.get("size") or len(each["tokens"])) >= _SHORTEST)
    return {tuple(each.get("tokens") or each["sketch"]) for each in long}


def _mostly_in(some: set[tuple[float, ...]], others: set[tuple[float, ...]]) -> bool:
    return 2 * len(some & others) > len(some)


class Repeats:
    """Losses of the script's own may go over their examples again by design, as PPO's does."""

    def __init__(self) -> None:
        self._last: set[tuple[float, ...]] = set()
        self._has_repeated = self._has_moved_on = False

    def of(self, shares: Sequence[Share], is_known: bool) -> Iterator[Mistake]:
        for first, other in combinations(shares, 2):
            if other.rank in first.peers or not any(each.uses for each in first.backwards):
                continue
            if same_inputs(first, other) or (
                is_known and _mostly_in(_examples_in([first]), _examples_in([other]))
            ):
                ranks = f"ranks {first.rank} and {other.rank}"
                yield Mistake(
                    "examples-repeat", f"{ranks} are data-parallel, yet they get the same inputs"
                )
                break
        examples = _examples_in(shares) if is_known else set()
        if examples and self._last:  # a loop that trains on one batch never moves on
            self._has_repeated |= _mostly_in(examples, self._last)
            self._has_moved_on |= not examples <= self._last
        self._last = examples
        if self._has_repeated and self._has_moved_on:
            yield Mistake(
                "examples-repeat", "most examples of a step repeat those of the step before"
            )
