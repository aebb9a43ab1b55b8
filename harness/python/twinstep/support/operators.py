"""Steps in at PyTorch's operators: at all of them with a mode, or at a few with kernels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import TypeGuard

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

Arguments = Sequence[object]
Keywords = Mapping[str, object]
#: Gets an operator, its arguments, and a function that runs it on those.
Interceptor = Callable[[OpOverload, Arguments, Keywords, Callable[[], object]], object]

_KEY = torch._C.DispatchKey.BackendSelect  # every call passes it, below autograd and the modes
_interceptors: dict[OpOverload, list[Interceptor]] = {}


def name_of(operator: OpOverload) -> str:
    return str(operator.overloadpacket.__name__)


def is_float(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def floats_in(value: object) -> list[torch.Tensor]:
    return list(filter(is_float, tree_leaves(value)))


def moves_no_value(operator: OpOverload) -> bool:
    in_place = torch.Tag.inplace_view in operator.tags
    return bool(operator.is_view or in_place or "c10d" in operator.namespace)


def written_by(operator: OpOverload, args: Arguments, kwargs: Keywords) -> list[torch.Tensor]:
    """The floating-point tensors that the operator writes to."""
    return floats_in(
        [
            args[number] if number < len(args) else kwargs.get(argument.name)
            for number, argument in enumerate(operator._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )


@cache
def operators_of(namespace: str) -> list[OpOverload]:
    """Those with a kernel of their own, which the others are composed of."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    operators = []
    for full_name in torch._C._dispatch_get_all_op_names():
        has_own = has_kernel(full_name, "CPU") or has_kernel(full_name, "CUDA")
        if not full_name.startswith(f"{namespace}::") or not has_own:
            continue
        name, _, overload = full_name.partition("::")[2].partition(".")
        operator = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
        if _interceptors.get(operator) or not has_kernel(full_name, _KEY.name):
            operators.append(operator)
    return operators


def intercept_operators(
    stack: ExitStack, operators: Sequence[OpOverload], interceptor: Interceptor
) -> None:
    """Until the stack is closed, in every thread. Only the latest interceptor of an operator is
    called. Unlike a mode, this leaves all other operators and torch.compile as they are."""
    library = torch.library.Library(operators[0].namespace, "IMPL")
    stack.callback(library._destroy)
    for operator in operators:
        waiting = _interceptors.setdefault(operator, [])
        if not waiting:
            library.impl(operator, partial(_kernel, operator), _KEY.name, with_keyset=True)
        waiting.append(interceptor)
        stack.callback(waiting.remove, interceptor)


def _kernel(
    operator: OpOverload, keys: torch._C.DispatchKeySet, *args: object, **kwargs: object
) -> object:
    run = partial(operator.redispatch, keys.remove(_KEY), *args, **kwargs)
    return _interceptors[operator][-1](operator, args, kwargs, run)


def _make_without_modes(kind: type, *args: object, **kwargs: object) -> object:
    with _disable_current_modes():
        return torch.Tensor.__new__(kind, *args, **kwargs)


def _let_subclasses_be_made() -> None:
    """Under any mode, Tensor's own constructor raises for a subclass, such as CausalBias."""
    for kind in torch.Tensor.__subclasses__():
        if kind.__new__ is torch.Tensor.__new__:
            kind.__new__ = staticmethod(_make_without_modes)


class Mode(TorchDispatchMode):  # type: ignore[misc]
    """Sees every operator of its thread, and can stand aside while it is on the stack."""

    aside = False

    def __init__(self) -> None:
        super().__init__()
        _let_subclasses_be_made()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else torch.compile would leave its functions uncompiled."""
        return True

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        earlier, self.aside = self.aside, True
        try:
            yield
        finally:
            self.aside = earlier

    def __torch_dispatch__(
        self, operator: OpOverload, _: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        kwargs = kwargs or {}
        return operator(*args, **kwargs) if self.aside else self.call(operator, args, kwargs)

    def call(self, operator: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        raise NotImplementedError


def _modes() -> list[object]:
    return list(map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack())))


def _restack(modes: Sequence[object]) -> None:
    for _ in _modes():
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


def hang_mode(mode: Mode) -> None:
    """Beneath the script's own modes, so that those may end before it does."""
    if mode not in (modes := _modes()):
        _let_subclasses_be_made()
        _restack(sorted([*modes, mode], key=lambda each: not isinstance(each, Mode)))


def take_mode_off(mode: Mode) -> None:
    if mode in (modes := _modes()):
        _restack([each for each in modes if each is not mode])
