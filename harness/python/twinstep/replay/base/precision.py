"""The arithmetic of one run of base: real fp64, or head's precision."""

import os
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch._ops import OpOverload

from ...support.asserts import drop_dtype_guards
from ...support.operators import Mode, hang_mode, name_of, take_mode_off
from ...support.patching import wrap
from ..arithmetic import RealDouble, Rounding, is_product, mark_as_weight
from .cancellation import Cancellation
from .head_trace import HeadTrace

_SIGNIFICANT_BITS = {"fp32": 24, "tf32": 11, "fp16": 11, "bf16": 8}
# Of a sum in an optimizer, relative to its terms: two roundings, or a chain of them.
_DOUBT_IN_16_BITS, _DOUBT_IN_FP32 = 2 * 2.0**-8, 16 * 2.0**-24
_PLAIN_KERNELS = {"_attn_implementation": ("eager", "sdpa"), "_experts_implementation": ("eager",)}


class Precision:
    """Run 0 is the truth. Run 1 is base as it is written, with head's rounding. The later ones also
    move each weight by up to one rounding, so that all their errors fall differently."""

    def __init__(
        self,
        stack: ExitStack,
        run: int,
        head: HeadTrace,
        in_pass: Callable[[], bool],
        on_failure: Callable[[str], None],
    ) -> None:
        self.wide = run == 0
        self._run, self._head, self._in_pass = run, head, in_pass
        self._bits = _SIGNIFICANT_BITS[head.header["precision"]]
        self._updating: Collection[str] = ()
        self._cancellation: Cancellation | None = None
        self._prepared: WeakSet[torch.nn.Module] = WeakSet()
        self._generator = torch.Generator().manual_seed(run)
        self.mode: Mode = RealDouble(on_failure) if self.wide else Rounding(self._bits_for)
        # Neither fp64 nor rounding alone can overflow, and head's trace says which steps to skip.
        wrap(stack, torch.amp.GradScaler, "__init__", self._switch_off)
        if self.wide or self._bits < 24:
            wrap(stack, torch.autocast, "__init__", self._switch_off)
        if (
            self.wide
        ):  # these make a blank tensor, and give it bytes of the dtype that they asked for
            wrap(stack, torch._utils, "_rebuild_tensor", self._as_written)
            wrap(stack, torch.Tensor, "__deepcopy__", self._as_written)

    def begin(self, model: torch.nn.Module, optimizers: Collection[torch.optim.Optimizer]) -> None:
        """It lasts for the rest of the process."""
        narrow = self._head.observed["narrow"]
        if self.wide:
            _widen(model, optimizers)
            # Some modules compare their input's dtype with their own before any operator runs.
            torch.nn.modules.module.register_module_forward_pre_hook(_widen_inputs)
        if self.wide or self._bits < 24 or narrow["updates"] or narrow["update_products"]:
            self.mode.__enter__()
            # A loader's workers make the data as they do for head.
            os.register_at_fork(after_in_child=lambda: setattr(self.mode, "aside", True))

    def prepare(self, module: torch.nn.Module) -> None:
        """Each module that is called, such as a frozen reference beside the model."""
        if self.wide and module not in self._prepared:
            self._prepared.add(module)
            _widen(module, ())
            _use_kernels_with_fp64(module)
            drop_dtype_guards(ExitStack(), set(map(type, module.modules())))

    def stored(
        self, tensor: torch.Tensor, value: torch.Tensor, nudged: bool = False
    ) -> torch.Tensor:
        """A copy of head's `value`, as base is to hold it in `tensor`."""
        value = value.to(tensor.device, tensor.dtype, copy=True)
        if nudged and self._run > 1:
            shift = torch.rand(value.shape, generator=self._generator, dtype=torch.float64) * 2 - 1
            factor = 1 + shift * 2.0 ** -min(self._bits, 23)
            value = (value * factor.to(value.device)).to(value.dtype)
        return value

    def put_weights(self, tensor: torch.Tensor, value: torch.Tensor, nudged: bool) -> None:
        tensor.data.copy_(self.stored(tensor, value, nudged))
        mark_as_weight(tensor)

    def begin_update(self, optimizer: torch.optim.Optimizer, names: Collection[str]) -> None:
        """`names` are head's, of the tensors that it steps."""
        self.end_update()
        self._updating = names
        if self.wide:
            return
        for group in optimizer.param_groups:
            if group.get("fused"):  # one kernel would hide the roundings that head may have
                group["fused"] = False
        is_narrow = any(each in names for each in self._head.observed["narrow"]["updates"])
        doubt = _DOUBT_IN_16_BITS if is_narrow else _DOUBT_IN_FP32
        self._cancellation = Cancellation(doubt * (-1) ** self._run)
        hang_mode(self._cancellation)

    def end_update(self) -> None:
        self._updating = ()
        if self._cancellation is not None:
            take_mode_off(self._cancellation)

    def _bits_for(self, func: OpOverload) -> int | None:
        narrow = self._head.observed["narrow"]
        if self._updating:
            names = narrow["updates"] + (narrow["update_products"] if is_product(func) else [])
            return 8 if any(each in self._updating for each in names) else None
        if self._bits == 24:
            return None
        everything = narrow["weights"] if self._in_pass() else narrow["loss"]
        softmax = narrow["loss"] and "softmax" in str(func)
        # A bias's gradient is a sum over the tokens, in the format of the product that it joined.
        of_a_bias = name_of(func) == "sum" and torch._C._current_graph_task_id() >= 0
        norm = narrow["norms"] and "layer_norm" in name_of(func)
        is_narrow = everything or softmax or of_a_bias or norm or is_product(func)
        return self._bits if is_narrow else None

    def _as_written(self, original: Callable[..., object], *arguments: object) -> object:
        with self.mode.standing_aside():
            return original(*arguments)

    def _switch_off(
        self,
        construct: Callable[..., None],
        made: torch.amp.GradScaler | torch.autocast,
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        construct(made, *arguments, **keywords)
        if not self.mode.aside:
            made._enabled = False


def _widen(model: torch.nn.Module, optimizers: Collection[torch.optim.Optimizer]) -> None:
    for each in model.parameters():
        if each.is_floating_point() and each.dtype != torch.float64:
            gradient, each.grad = each.grad, None
            each.data = each.data.double()
            each.grad = None if gradient is None else gradient.double()
    for module in model.modules():
        for key, each in module._buffers.items():
            if each is not None and each.is_floating_point():
                module._buffers[key] = each.double()
    for state in (each for one in optimizers for each in one.state.values()):
        for key, each in state.items():
            if torch.is_tensor(each) and each.is_floating_point() and key != "step":
                state[key] = each.double()


def _widen_inputs(_: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        each.double() if torch.is_tensor(each) and each.is_floating_point() else each
        for each in args
    )


def _use_kernels_with_fp64(module: torch.nn.Module) -> None:
    """transformers' flash attention and grouped experts have none."""
    for each in module.modules():
        for key, plain in _PLAIN_KERNELS.items():
            if getattr(vars(each).get("config"), key, None) not in (None, *plain):
                setattr(each.config, key, plain[-1])
