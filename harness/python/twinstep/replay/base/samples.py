"""Keeps what head sampled, and hands it to base in place of its own samples."""

import pickle
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...support.patching import Guard, wrap
from ...support.ranks import own_rank

_SETTINGS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens")
Tokens = tuple[int, ...]


@dataclass(frozen=True)
class _Generation:
    """One call of transformers' `generate`."""

    rows: list[tuple[Tokens, list[int]]]  # each prompt without its padding, and what followed
    settings: dict[str, object]
    random_before: bytes
    random_after: torch.Tensor


class _Call:
    def __init__(
        self, model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._model, self._kwargs = model, kwargs
        self._config = kwargs.get("generation_config", args[1] if len(args) > 1 else None)
        self.ids: Any = kwargs.get("input_ids", kwargs.get("inputs", args[0] if args else None))
        self.copies = self.setting("num_return_sequences") or 1
        self.echoes = not model.config.is_encoder_decoder  # its output begins with its input

    def setting(self, key: str) -> Any:
        owners = (self._config, self._model.generation_config)
        values = (self._kwargs.get(key), *(getattr(each, key, None) for each in owners))
        return next((each for each in values if each is not None), None)

    def prompts(self) -> list[Tokens]:
        mask = self._kwargs.get("attention_mask")
        rows = self.ids if mask is None else map(torch.masked_select, self.ids, mask.bool())
        return [tuple(row.tolist()) for row in rows for _ in range(self.copies)]


def _random_state() -> bytes:
    return bytes(torch.get_rng_state().tolist())


class _Watch:
    """Sees `generate`, and outside it each `multinomial` that follows a pass in its step."""

    def __init__(self, stack: ExitStack, guard: Guard) -> None:
        self.after_pass = False
        self._stack, self._guard = stack, guard
        self._attached = self._generating = False
        for owner in (torch, torch.Tensor):
            wrap(stack, owner, "multinomial", self._multinomial)

    def attach(self) -> None:
        """Does nothing until transformers has been imported."""
        module = sys.modules.get("transformers.generation.utils")
        if module is not None and not self._attached:
            self._attached = True
            wrap(self._stack, module.GenerationMixin, "generate", self._generate)

    def _generate(
        self, original: Callable[..., Any], model: torch.nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        call = _Call(model, args, kwargs)
        if self._generating or not torch.is_tensor(call.ids) or call.ids.is_floating_point():
            return original(model, *args, **kwargs)
        self._generating = True
        try:
            return self.generate(call, lambda: original(model, *args, **kwargs))
        finally:
            self._generating = False

    def _multinomial(
        self, original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        drawn = original(*args, **kwargs)
        if self._generating or not self.after_pass or torch.compiler.is_compiling():
            return drawn
        weights = args[0] if args else kwargs["input"]
        return self.draw(drawn, weights.shape[-1])

    def generate(self, call: _Call, run: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def draw(self, drawn: torch.Tensor, choices: int) -> torch.Tensor:
        raise NotImplementedError


class SampleKeeper(_Watch):
    def __init__(self, stack: ExitStack, guard: Guard, folder: Path) -> None:
        super().__init__(stack, guard)
        self._folder = folder

    def _keep(self, sample: _Generation | tuple[torch.Tensor, int]) -> None:
        with (self._folder / f"samples-{own_rank()}.pickle").open("ab") as file:
            pickle.dump(sample, file)

    def generate(self, call: _Call, run: Callable[[], Any]) -> Any:
        before, output = _random_state(), run()
        rows = getattr(output, "sequences", output)[:, call.ids.shape[1] * call.echoes :].tolist()
        settings = {key: call.setting(key) for key in _SETTINGS}
        pairs = list(zip(call.prompts(), rows, strict=False))
        self._guard(self._keep, _Generation(pairs, settings, before, torch.get_rng_state()))
        return output

    def draw(self, drawn: torch.Tensor, choices: int) -> torch.Tensor:
        self._guard(self._keep, (drawn.cpu(), choices))
        return drawn


def read_all(file: Path) -> Iterator[Any]:
    # A rank may have been killed in the middle of one that nobody needs.
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), file.open("rb") as source:
        while True:
            yield pickle.load(source)


class SampleReplay(_Watch):
    """Completions are found by their prompts, so the two may batch them differently."""

    def __init__(self, stack: ExitStack, guard: Guard, folder: Path, ranks: Sequence[int]) -> None:
        """`ranks` are those of head that held different data."""
        super().__init__(stack, guard)
        self.excuse = ""  # for a disagreement
        self.warnings: list[str] = []
        self.replayed = False
        every = [each for rank in ranks for each in read_all(folder / f"samples-{rank}.pickle")]
        self._draws = deque(each for each in every if isinstance(each, tuple))
        self._in_order = len(ranks) == 1
        generations = [each for each in every if isinstance(each, _Generation)]
        self._random_states = {each.random_before: each.random_after for each in generations}
        self._completions: dict[Tokens, deque[tuple[list[int], dict[str, object]]]] = defaultdict(
            deque
        )
        for each in generations:
            for prompt, completion in each.rows:
                self._completions[prompt].append((completion, each.settings))

    def generate(self, call: _Call, run: Callable[[], Any]) -> Any:
        prompts = call.prompts()
        if any(prompts.count(each) > len(self._completions[each]) for each in prompts):
            return run()  # other data, which the judge will name
        if call.setting("output_scores") or call.setting("output_logits"):
            self.excuse = "base asks `generate` for its scores, so head's samples cannot stand in"
            return run()
        rows, settings = zip(*(self._completions[each].popleft() for each in prompts), strict=True)
        self.replayed = True
        self.warnings += [
            f"head samples with {key} = {settings[0][key]}, and base with {call.setting(key)}"
            for key in _SETTINGS
            if settings[0][key] != call.setting(key)
        ]
        padding, longest = call.setting("pad_token_id"), max(map(len, rows))
        filled = [
            row + [row[-1] if padding is None else padding] * (longest - len(row)) for row in rows
        ]
        output = call.ids.new_tensor(filled)
        if call.echoes:
            output = torch.cat([call.ids.repeat_interleave(call.copies, 0), output], 1)
        # So that data which is drawn from the same generator later is the same too.
        if (state := self._random_states.get(_random_state())) is not None:
            torch.set_rng_state(state)
        if not call.setting("return_dict_in_generate"):
            return output
        return sys.modules["transformers.generation.utils"].GenerateDecoderOnlyOutput(output)

    def draw(self, drawn: torch.Tensor, choices: int) -> torch.Tensor:
        theirs, their_choices = self._draws.popleft() if self._draws else (None, 0)
        if self._in_order and their_choices == choices and theirs.shape == drawn.shape:
            self.replayed = True
            return drawn.copy_(theirs)
        self._in_order = False
        self.excuse = (
            "the two call torch.multinomial on different batches, so head's samples cannot stand "
            "in for base's; sample in the same way, or with transformers' `generate`"
        )
        return drawn
