"""Downloads models and tokenizes text for the program: a line of JSON in, a line of JSON out."""

import json
import os
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from .data.chats import ChatEncoder
from .data.errors import BadInput, error_answer

_TOKENIZER = ["tokenizer*.json", "special_tokens_map.json", "chat_template.jinja"]
# For each part of a model: the files that it needs, and those that come too if they are there.
_PARTS = {
    "config": (["config.json"], []),
    "tokenizer": (["tokenizer.json"], ["config.json", *_TOKENIZER]),
    "model": (["config.json", "model*.safetensors"], _TOKENIZER),
}


def download(name: str, revision: str, part: str) -> str:
    from huggingface_hub import errors, snapshot_download

    needed, more = _PARTS[part]
    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=needed + more))
    except (
        errors.HFValidationError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
    ) as error:
        reason = str(error).strip().splitlines()[0]
        raise BadInput(
            f'cannot get "{name}" ({reason}); check the name, or set HF_TOKEN'
        ) from error
    for pattern in needed:
        if not any(folder.glob(pattern)):
            raise BadInput(f'"{name}" has no {pattern}; name another model')
    return str(folder)


class Encoder:
    """Turns the text of a record into `input_ids` and `labels`."""

    def __init__(self, tokenizer: str, chat_template: str | None = None) -> None:
        from .data.texts import TextEncoder

        self._folder, self._template = Path(tokenizer), chat_template
        self._texts = TextEncoder(self._folder)

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self._folder, self._template)

    def encode(self, text: dict[str, Any]) -> dict[str, list[int]]:
        return self._chats.encode(**text) if "messages" in text else self._texts.encode(**text)


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # whatever a library prints is not an answer
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would load it, in vain
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    encoder = None
    for line in sys.stdin.buffer:
        request = json.loads(line)
        answer: dict[str, Any] = {}
        try:
            if "download" in request:
                answer["folder"] = download(request.pop("download"), **request)
            elif encoder is None:
                encoder = Encoder(**request)
            else:
                answer |= encoder.encode(request["encode"])
        except Exception as error:
            answer = error_answer(error, "'tokenizers<1' transformers jinja2")
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
