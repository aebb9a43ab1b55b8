"""Sees each step of an optimizer: after its closure, and around the user's own hooks."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch.optim import optimizer as torch_optimizer
from torch.utils.hooks import RemovableHandle

from ..support.patching import Guard


class UpdateWatch:
    """Of optimizers that step inside one another, such as Lookahead's, it sees the outermost."""

    def __init__(
        self,
        stack: ExitStack,
        guard: Guard,
        before: Callable[..., None],
        after: Callable[[torch.optim.Optimizer], None],
    ) -> None:
        """After a closure, `before` also gets the loss that it gave, in a list."""
        self._guard, self._before, self._after = guard, before, after
        self._depth = 0
        self._last_hook: RemovableHandle | None = None
        _dispatcher.add(self)
        stack.callback(_dispatcher.remove, self)

    def enter(self, optimizer: torch.optim.Optimizer) -> None:
        self._depth += 1
        if self._depth == 1:  # registered now, so that it follows the user's hooks
            self._last_hook = optimizer.register_step_pre_hook(self._just_before)

    def leave(self, optimizer: torch.optim.Optimizer) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0 and self._last_hook is not None:
            self._last_hook.remove()
            self._last_hook = None
            self._guard(self._after, optimizer)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _just_before(
        self, optimizer: torch.optim.Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        if self._depth > 1:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._guard(self._before, optimizer)
            return None

        def watched() -> object:
            loss = closure()
            self._guard(self._before, optimizer, [loss])
            return loss

        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, kwargs | {"closure": watched}


class _Dispatcher:
    """One pair of global hooks for all watches. PyTorch lets only its last hook remove itself."""

    def __init__(self) -> None:
        self._watches: list[UpdateWatch] = []
        self._handles: list[RemovableHandle] = []

    def add(self, watch: UpdateWatch) -> None:
        self._watches.append(watch)
        if not self._handles:
            self._handles = [
                torch_optimizer.register_optimizer_step_pre_hook(self._enter),
                torch_optimizer.register_optimizer_step_post_hook(self._leave),
            ]

    def remove(self, watch: UpdateWatch) -> None:
        self._watches.remove(watch)
        while self._handles and not self._watches:
            self._handles.pop().remove()

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _enter(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._handles[1].hooks_dict_ref().move_to_end(self._handles[1].id)
        for watch in self._watches:
            watch.enter(optimizer)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _leave(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for watch in list(self._watches):
            watch.leave(optimizer)


_dispatcher = _Dispatcher()
