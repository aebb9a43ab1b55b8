"""Tokenizes a prompt with its completion."""

import json
from pathlib import Path

from tokenizers import Encoding, Tokenizer

from .chats import IGNORED
from .errors import BadInput


class TextEncoder:
    """With the tokenizer.json of a model's folder."""

    def __init__(self, folder: Path) -> None:
        if not hasattr(Encoding, "offsets"):  # as in 1.0
            raise ImportError("this tokenizers gives no offsets, by which prompts are masked")
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            names = ("config.json", "special_tokens_map.json", "tokenizer_config.json")
            files = [folder / name for name in names if (folder / name).exists()]
            config = {
                key: value
                for file in files
                for key, value in json.loads(file.read_bytes()).items()
                if value is not None
            }
        except Exception as error:  # tokenizers raises nothing narrower
            raise BadInput(f"the tokenizer cannot be read ({error}); copy it again") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        end = config.get("eos_token_id")
        if token := config.get("eos_token"):
            end = self._tokenizer.token_to_id(
                token["content"] if isinstance(token, dict) else token
            )
        self._end = end[0] if isinstance(end, list) else end

    def encode(self, prompt: str, completion: str) -> dict[str, list[int]]:
        encoding = self._tokenizer.encode(prompt + completion)
        ids = list(encoding.ids)
        # A token that reaches into the completion is part of it.
        masked = sum(
            end <= len(prompt) and (end > 0 or i == 0)
            for i, (_, end) in enumerate(encoding.offsets)
        )
        if self._end is not None and ids[-1:] != [self._end]:
            ids.append(self._end)
        masked = masked if prompt else 0
        return {"input_ids": ids, "labels": [IGNORED] * masked + ids[masked:]}
