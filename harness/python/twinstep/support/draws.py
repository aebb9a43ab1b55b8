"""Random draws are inputs of a pass: they are recorded, and given to its replays."""

import os
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch._ops import OpOverload

from .call_sites import call_site, is_making_lazy_weights
from .generators import GeneratorStates
from .operators import Arguments, Keywords, intercept_operators, name_of, operators_of

# These draw inside a larger kernel, and give no tensor that could be handed back.
_FUSED = ("attention", "sdp", "rrelu", "rnn", "dropout_state")


class OtherDraws(RuntimeError):
    """A replay does not draw what the subject drew."""


@dataclass(frozen=True)
class Draw:
    kind: str  # the distribution and its settings, such as "bernoulli 0.9"
    site: str  # the lines that drew it
    values: torch.Tensor
    #: Equal for a draw that is repeated from a restored generator, as a checkpoint does.
    key: Hashable = None
    generator: torch.Generator | None = None  # if it is not the global one,
    before: bytes = b""  # and its state before the draw


@dataclass
class Draws:
    """Of one pass."""

    drawn: list[Draw] = field(default_factory=list)
    states: GeneratorStates | None = None  # before it, if it drew from Python's or NumPy's
    hidden: bool = False  # a kernel drew numbers that cannot be recorded

    def __bool__(self) -> bool:
        return bool(self.drawn or self.states or self.hidden)


@cache
def _random_operators(fused: bool = False) -> list[OpOverload]:
    return [
        operator
        for operator in operators_of("aten")
        if torch.Tag.nondeterministic_seeded in operator.tags
        and fused == any(word in name_of(operator) for word in _FUSED)
    ]


def _states(generator: torch.Generator | None = None) -> tuple[bytes, ...]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    states = [generator.get_state()] if generator else [torch.get_rng_state(), *on_gpu]
    return tuple(bytes(state.tolist()) for state in states)


def works_for(thread: int) -> bool:
    """Whether this is that thread, or autograd's. Any other may be preparing data meanwhile."""
    return bool(threading.get_ident() == thread or torch._C._current_graph_task_id() >= 0)


def watch_draws(stack: ExitStack, on_draw: Callable[[Draw], torch.Tensor | None]) -> None:
    """`on_draw` may return values that replace those that were drawn."""
    process = os.getpid()
    drawing: set[int] = set()  # threads

    def draw(
        operator: OpOverload, args: Arguments, kwargs: Keywords, run: Callable[[], object]
    ) -> object:
        # A loader's worker inherits this, and the compiler draws numbers of its own.
        thread, generator = threading.get_ident(), kwargs.get("generator")
        if thread in drawing or os.getpid() != process or torch._guards.CompileContext.try_get():
            return run()
        drawing.add(thread)
        try:
            states, result = _states(generator), run()
            name = name_of(operator).rstrip("_")
            numbers = [each for each in args if type(each) in (int, float)]
            values: torch.Tensor = result[1] if isinstance(result, tuple) else result
            if name == "native_dropout":
                name, numbers = "bernoulli", [1 - numbers[0]]  # type: ignore[operator]
            if values.is_meta:
                return result
            kind = " ".join([name, *(f"{each:.6g}" for each in numbers)])
            key = hash(states), kind, tuple(values.shape)
            if (
                given := on_draw(Draw(kind, call_site(2), values, key, generator, states[0]))
            ) is None:
                return result
            values.copy_(given)
            if isinstance(result, tuple):
                result[0].copy_(args[0] * values / (numbers[0] or 1))
            return result
        finally:
            drawing.remove(thread)

    intercept_operators(stack, _random_operators(), draw)


def kept_draw(draw: Draw) -> Draw:
    """On the host, and fit to be pickled."""
    dtype = torch.bool if draw.kind.startswith("bernoulli") else draw.values.dtype
    return Draw(draw.kind, draw.site, draw.values.detach().to("cpu", dtype, copy=True))


def record_draws(stack: ExitStack, with_values: bool = True) -> Draws:
    """They are complete once the stack is closed."""
    draws, keys = Draws(), set()
    before, thread = GeneratorStates.now(), threading.get_ident()

    def keep(draw: Draw) -> None:
        if draw.key not in keys and works_for(thread) and not is_making_lazy_weights():
            keys.add(draw.key)
            draws.drawn.append(
                kept_draw(draw if with_values else replace(draw, values=torch.empty(0)))
            )

    def finish() -> None:
        draws.states = None if before.is_current_outside_pytorch() else before

    def note_hidden(
        operator: OpOverload, _: Arguments, __: Keywords, run: Callable[[], object]
    ) -> object:
        states, result = _states(), run()
        draws.hidden |= _states() != states
        return result

    intercept_operators(stack, _random_operators(fused=True), note_hidden)
    stack.callback(finish)
    watch_draws(stack, keep)
    return draws


class Giver:
    """Hands one pass its draws in their order, and the same again when it is recomputed."""

    def __init__(self, count: int, values_for: Callable[[int, Draw], torch.Tensor]) -> None:
        """`values_for(number, draw)` raises OtherDraws if the subject's is not of that kind."""
        self._count, self._values_for = count, values_for
        self._given: dict[Hashable, torch.Tensor] = {}
        self._in_forward = True

    def __call__(self, draw: Draw) -> torch.Tensor | None:
        if self._in_forward and draw.key not in self._given:
            if len(self._given) == self._count:
                raise OtherDraws("it draws more random numbers than the subject")
            self._given[draw.key] = self._values_for(len(self._given), draw)
        return self._given.get(draw.key)

    def end_forward(self) -> None:
        self._in_forward = False
        if len(self._given) < self._count:
            raise OtherDraws("it draws fewer random numbers than the subject")


def require_same_kind(recorded: Draw, draw: Draw, same_code: bool) -> None:
    """A mask or a normal means the same in any code. A uniform number may be used in many ways."""
    meaning_is_fixed = draw.kind.startswith(("bernoulli", "normal"))
    same_line = recorded.site.split(" ")[0] == draw.site.split(" ")[0]
    if recorded.kind != draw.kind or not (same_code or meaning_is_fixed or same_line):
        raise OtherDraws(f"it draws `{draw.kind}` in another way than the subject")


def whole_giver(draws: Draws, same_code: bool = True) -> Giver:
    def values_for(number: int, draw: Draw) -> torch.Tensor:
        recorded = draws.drawn[number]
        require_same_kind(recorded, draw, same_code)
        if recorded.values.shape != draw.values.shape:
            raise OtherDraws("its random numbers have another shape than the subject's")
        return recorded.values

    return Giver(len(draws.drawn), values_for)


def give_draws(stack: ExitStack, giver: Giver, states: GeneratorStates | None) -> None:
    """Afterwards the generators are as they were before."""
    stack.callback(GeneratorStates.now().restore)
    if states is not None:
        states.restore()
    seen: set[torch.Generator] = set()
    thread = threading.get_ident()

    def give(draw: Draw) -> torch.Tensor | None:
        if not works_for(thread):
            return None
        if draw.generator is not None and draw.generator not in seen:
            seen.add(draw.generator)
            state = torch.tensor(list(draw.before), dtype=torch.uint8, device="cpu")
            stack.callback(draw.generator.set_state, state)
        return giver(draw)

    watch_draws(stack, give)
