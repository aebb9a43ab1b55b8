"""What went into each module of one pass, and what came out, forward and backward."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import torch

from ...support import models
from ...trace.measures import Tokens
from ..layouts.twin import on_disk

Arguments = tuple[tuple[object, ...], dict[str, object]]  # of a call

_LARGEST_IN_MEMORY = 1 << 22  # bytes


def kept(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the host, which a large tensor has on disk."""
    dense = tensor.detach().to_dense()
    return on_disk(dense) if dense.nbytes > _LARGEST_IN_MEMORY else dense.to("cpu", copy=True)


def total(pieces: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """As autograd adds them."""
    return reduce(torch.add, pieces) if pieces else torch.zeros_like(like)


def boundary(value: object, side: str) -> dict[str, torch.Tensor]:
    """The tensors that cross a module's boundary, each once. A mask is none of them."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for key, tensor in models.tensors_in(value, side):
        is_choice = side == "out" and tensor.dtype == torch.long
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if is_plain and (is_choice or (tensor.is_floating_point() and "mask" not in key)):
            found.setdefault(id(tensor), (key, tensor))
    return dict(found.values())


def words_in(arguments: Arguments) -> tuple[str, ...]:
    """A model may call one module for each word of a set, in another order in each process."""
    return tuple(each for each in (*arguments[0], *arguments[1].values()) if type(each) is str)


@dataclass(eq=False)
class Call:
    """Of one module. Its keys are those of `boundary`, and the names of parameters."""

    path: str
    words: tuple[str, ...] = ()  # among its arguments
    children: list["Call"] = field(default_factory=list)
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    #: For each tensor that needed a gradient, the terms of that in the order in which they came.
    #: An input's are from within the call, and an output's from outside it.
    gradients: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    parameter_gradients: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    #: the indices that topk gave in its own code
    choices: list[torch.Tensor] = field(default_factory=list)
    indices: torch.Tensor | None = None  # of the experts that it was told to use
    with_graph: bool = False
    #: Its tensors' gradients cannot be told apart, so it counts as a part of its parent.
    blurred: bool = False
    judged: bool = True  # or else the twin only takes its results
    #: Its noise is measured even where it agrees with the twin, to say what could have slipped by.
    gauged: bool = False

    def walk(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def walk_up(self) -> Iterator["Call"]:
        """Each after all within it."""
        for child in self.children:
            yield from child.walk_up()
        yield self


@dataclass(eq=False)
class Taps:
    root: Call
    tokens: Tokens | None
    #: The parameters whose gradients can be seen, by their names within the pass's module.
    parameters: set[str] = field(default_factory=set)
    bytes: int = 0
    #: at its first child, since accelerate turns it on within `forward`
    autocast: torch.dtype | None = None
    #: From a tensor of the pass, the part that the taps keep, if they keep any.
    cut: Callable[[torch.Tensor], torch.Tensor | None] | None = None
    by_row: bool = False  # its tokens are not neighbours, so no code that mixes them can be judged
    #: By path, the modules that the twin does not run, each with its result on the meta device.
    skipped: dict[str, object] = field(default_factory=dict)


#: A call, and a key of its gradients; or a parameter's name, with that parameter's dtype.
Receiver = tuple[Call, str, torch.dtype | None]


class Keeper:
    """Decides what becomes of the tensors that cross the boundaries in one pass."""

    taps: Taps
    #: Modules whose code counts as their caller's.
    untapped: Collection[torch.nn.Module] = ()

    def enter(
        self, call: Call, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]
    ) -> None:
        raise NotImplementedError

    def leave(self, call: Call, arguments: Arguments, output: object) -> None:
        raise NotImplementedError

    def choose(self, call: Call, indices: torch.Tensor) -> None:
        """Those that topk gave in its own code."""
        raise NotImplementedError

    def receive(self, gradient: torch.Tensor, receivers: Sequence[Receiver]) -> None:
        """One term of a gradient."""
        raise NotImplementedError
