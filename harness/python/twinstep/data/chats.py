"""Tokenizes chats as transformers does, and finds the tokens of the assistant's turns."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from os.path import commonprefix
from pathlib import Path
from typing import Any

from .errors import BadInput

IGNORED = -100

Turn = dict[str, Any]
Span = tuple[int, int]  # of characters

_MARK = "\U000f0000"  # for private use, and so in no template
_GENERATION = re.compile(r"{%-?\s*generation\s*-?%}")
# A fixed day, so that the same file gives the same tokens tomorrow.
_TODAY = datetime(2025, 1, 1)
# Of a turn's fields, those that hold text which a template may know nothing of.
_TURN_TEXTS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")


def _shared(a: str, b: str) -> int:
    return len(b) if a.startswith(b) else len(commonprefix([a, b]))


def _is_plain(folder: Path) -> bool:
    """Whether tokenizer.json is to be taken as it is: the folder names no class of transformers'.
    AutoTokenizer would then guess one from the model, or want to run a stranger's code."""
    file = folder / "tokenizer_config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    named = config.get("tokenizer_class")
    return "auto_map" in config or named in (None, "PreTrainedTokenizerFast", "TokenizersBackend")


def _with_arguments_as(kind: type, turn: Turn) -> Turn:
    """The arguments of the turn's calls as JSON text (`str`), or as objects (`dict`)."""
    turn = deepcopy(turn)
    for call in turn.get("tool_calls") or []:
        function = call.get("function", call)
        given = function.get("arguments", {})
        if kind is str and not isinstance(given, str):
            function["arguments"] = json.dumps(given, ensure_ascii=False)
        elif kind is dict:
            function["arguments"] = json.loads(given) if isinstance(given, str) else given
    return turn


def _accepted(messages: list[Turn], render: Callable[..., str]) -> tuple[list[Turn], str]:
    """The turns in a form that the template takes, and their text. Some templates want a call's
    arguments as an object, and others as JSON text."""
    try:
        return messages, render(messages)
    except BadInput:
        for kind in (str, dict):
            # Calls that are malformed get the template's first complaint.
            with suppress(BadInput, AttributeError, TypeError, ValueError):
                turns = [_with_arguments_as(kind, turn) for turn in messages]
                return turns, render(turns)
        raise


class ChatEncoder:
    def __init__(self, folder: Path, template: str | None) -> None:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        try:
            loader = PreTrainedTokenizerFast if _is_plain(folder) else AutoTokenizer
            self._tokenizer = loader.from_pretrained(str(folder), trust_remote_code=False)
        except Exception as error:  # transformers raises nothing narrower
            raise BadInput(f"transformers cannot read the tokenizer ({error})") from error
        if template:
            self._tokenizer.chat_template = template
        if not self._tokenizer.chat_template:
            raise BadInput(
                "messages need a chat template, and the tokenizer has none; give text, or a "
                "template with data.chat_template"
            )
        self._special_ids = set(self._tokenizer.added_tokens_decoder)

    def encode(
        self, messages: list[Turn], targets: list[int], arguments: dict[str, Any]
    ) -> dict[str, list[int]]:
        def render(turns: list[Turn], prompting: bool = False) -> str:
            return str(self._apply(turns, arguments, add_generation_prompt=prompting))

        messages, text = _accepted(messages, render)
        self._refuse_dropped(messages, arguments, text)
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, offsets = encoding["input_ids"], encoding["offset_mapping"]

        declared = self._declared_mask(messages, arguments)
        if declared and targets == [i for i, m in enumerate(messages) if m["role"] == "assistant"]:
            mask = declared
        else:
            spans = [self._span(render, messages, i, text) for i in targets]
            # A token that reaches into a turn is part of it.
            ends = [end for _, end in offsets]
            mask = [False] * len(ids)
            for first, last in spans:
                for i in range(bisect_right(ends, first), bisect_right(ends, last)):
                    mask[i] = declared[i] if declared else True
        labels = [token if kept else IGNORED for token, kept in zip(ids, mask, strict=True)]
        return {"input_ids": ids, "labels": labels}

    def _apply(self, turns: list[Turn], arguments: dict[str, Any], **options: Any) -> Any:
        options = {"strftime_now": _TODAY.strftime, **arguments, "tokenize": False, **options}
        try:
            return self._tokenizer.apply_chat_template(turns, **options)
        except ImportError:
            raise
        except Exception as error:  # a template can raise anything
            raise BadInput(f"the chat template refuses these messages ({error})") from error

    def _refuse_dropped(self, messages: list[Turn], arguments: dict[str, Any], text: str) -> None:
        def changes(turns: list[Turn], other: list[Turn]) -> bool:
            try:
                return bool(self._apply(turns, arguments) != self._apply(other, arguments))
            except BadInput:
                return True

        def without(name: str, turns: list[Turn]) -> list[Turn]:
            return [{key: each[key] for key in each if key != name} for each in turns]

        dropped = [
            name
            for name in ("tools", "documents")
            if arguments.get(name) and self._apply(messages, arguments | {name: None}) == text
        ]
        for name in _TURN_TEXTS:
            # Many templates keep the reasoning of a last turn only, by design.
            last = max((i + 1 for i, each in enumerate(messages) if each.get(name)), default=0)
            if last and not changes(messages[:last], without(name, messages[:last])):
                dropped.append(name)
        for role in sorted({each["role"] for each in messages if each.get("content")}):
            marked = [m | {"content": _MARK} if m["role"] == role else m for m in messages]
            if not changes(messages, marked):
                dropped.append(f"the content of the role {role}")
        if dropped:
            raise BadInput(
                f"the chat template leaves out {dropped[0]}; give one that renders that with "
                "data.chat_template, or set a field aside with data.ignore_fields"
            )

    def _declared_mask(self, messages: list[Turn], arguments: dict[str, Any]) -> list[bool] | None:
        """A template may mark the assistant's text itself, with {% generation %}."""
        source = self._tokenizer.get_chat_template(tools=arguments.get("tools"))
        if not _GENERATION.search(source):
            return None
        wanted = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        return list(map(bool, self._apply(messages, arguments, **wanted)["assistant_masks"]))

    def _span(self, render: Callable[..., str], messages: list[Turn], i: int, text: str) -> Span:
        """Where turn i lies in the text: from the end of its header, through its end mark."""
        before = render(messages[:i], True) if i > 0 else _MARK
        through = render(messages[: i + 1])
        if text.startswith(before) and text.startswith(through):
            return len(before), len(through)

        # Many templates write a chat's last turn, or the prompt for it, in a way of their own.
        # The turn is then found as what changes when a mark takes its place.
        marked = [*messages[:i], {"role": "assistant", "content": _MARK}]
        head, found, tail = render(marked + messages[i + 1 :]).partition(_MARK)
        closing = render(marked).partition(_MARK)[2]
        first = len(before) if text.startswith(before) else _shared(text, head)
        after = _shared(text[first:][::-1], tail[::-1])
        history = _shared(head, render(messages[:i])) if i > 0 else 0
        if found and first >= history and text.startswith(through):
            return first, len(through)
        if not found or first < history or after < len(tail) - len(closing):
            raise BadInput(
                f"the chat template rewrites other turns with turn {i + 1}, so its tokens cannot "
                "be found; give input_ids and labels, or a template with {% generation %}"
            )
        end = len(text) - after
        return first, end + self._end_mark(text[end:], closing)

    def _end_mark(self, rest: str, closing: str) -> int:
        """How much of `rest` closes the turn: the tokens that would close a last turn too."""
        ours, last = (
            self._tokenizer(each, add_special_tokens=False, return_offsets_mapping=True)
            for each in (rest[: 2 * len(closing) + 64], closing)
        )
        shared = len(commonprefix([ours["input_ids"], last["input_ids"]]))
        special = self._special_ids
        marks = [i for i, token in enumerate(ours["input_ids"]) if token in special]
        if marks[:1] == [0] and special.intersection(last["input_ids"][:1]):
            shared = max(shared, 1)  # a last turn may have an end mark of its own
        shared = min([shared, *marks[1:2]])  # a second mark begins the next turn
        return int(ours["offset_mapping"][shared - 1][1]) if shared else 0
