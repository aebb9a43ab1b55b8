"""What the recorder learns from the model's forward passes."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch


class ForwardWatch:
    """Shows `on_batch` the arguments of each training pass, by name."""

    def __init__(
        self,
        stack: ExitStack,
        model: Any,
        on_batch: Callable[[Mapping[str, Any]], None],
    ) -> None:
        self.paused = False
        self.drew_random_numbers = False
        self.product_dtype = torch.float32  # the narrowest that a matrix product gave
        self._model, self._on_batch = model, on_batch
        self._random_state: list[Any] = []

        hooks = [
            model.register_forward_pre_hook(self._before, with_kwargs=True),
            model.register_forward_hook(self._after),
        ]
        for module in model.modules():
            if any(each.dim() > 1 for each in module.parameters(recurse=False)):
                hooks.append(module.register_forward_hook(self._note_dtype))
        for hook in hooks:
            stack.callback(hook.remove)

    def _training(self) -> bool:
        return not self.paused and torch.is_grad_enabled()

    def _current_random_state(self) -> list[Any]:
        device = next(self._model.parameters()).device
        on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]

    def _before(self, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if self._training():
            names = inspect.signature(model.forward).parameters
            self._on_batch(dict(zip(names, arguments, strict=False)) | keywords)
            self._random_state = self._current_random_state()

    def _after(self, *_: Any) -> None:
        if self._training():
            same = all(map(torch.equal, self._random_state, self._current_random_state()))
            self.drew_random_numbers |= not same

    def _note_dtype(self, _module: Any, _arguments: Any, output: Any) -> None:
        if not self.paused and getattr(output, "dtype", None) in (torch.bfloat16, torch.float16):
            self.product_dtype = output.dtype

    def precision(self) -> str:
        """As a trace names it."""
        if self.product_dtype != torch.float32:
            return "bf16" if self.product_dtype == torch.bfloat16 else "fp16"
        matmul = torch.backends.cuda.matmul
        on_gpu = next(self._model.parameters()).is_cuda
        tf32 = on_gpu and (getattr(matmul, "fp32_precision", "") == "tf32" or matmul.allow_tf32)
        return "tf32" if tf32 else "fp32"

    def dropout_in_use(self) -> list[str]:
        """The settings that look like dropout and are not zero."""
        found = []
        for path, module in self._model.named_modules():
            for key, value in vars(module).items():
                named = "drop" in key or (key == "p" and "Dropout" in type(module).__name__)
                if named and module.training and isinstance(value, float) and value > 0:
                    found.append(f"{path}.{key} = {value}")
        return found
