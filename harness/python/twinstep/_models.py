"""Downloads models and tokenizes text for the program: a line of JSON in, a line of JSON out."""

import json
import re
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

IGNORED = -100
_FILES = ["config.json", "model*.safetensors", "tokenizer*.json", "special_tokens_map.json"]

_LIBRARIES = "'tokenizers<1' huggingface_hub jinja2"


class BadInput(Exception):
    pass


def download(name: str, revision: str, config_only: bool) -> str:
    from huggingface_hub import errors, snapshot_download

    try:
        patterns = ["config.json"] if config_only else [*_FILES, "chat_template.jinja"]
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except (
        errors.HFValidationError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
    ) as error:
        reason = str(error).strip().splitlines()[0]
        raise BadInput(
            f'cannot get "{name}" ({reason}); check the name, or set HF_TOKEN'
        ) from error
    if not (folder / "config.json").exists() or not (
        config_only or any(folder.glob("model*.safetensors"))
    ):
        raise BadInput(f'"{name}" has no config.json or no safetensors weights; name another model')
    return str(folder)


class Encoder:
    """Turns a record into `input_ids` and `labels`, with the tokenizer of a model's folder."""

    def __init__(self, folder: Path) -> None:
        from tokenizers import Encoding, Tokenizer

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
        self._special = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, dict | str)
        }
        end = config.get("eos_token_id")
        if "eos_token" in self._special:
            end = self._tokenizer.token_to_id(self._special["eos_token"])
        self._end = end[0] if isinstance(end, list) else end

        template = config.get("chat_template")
        if (folder / "chat_template.jinja").exists():
            template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        self._template: Any = template and _compile(template)

    def encode(self, record: dict[str, Any]) -> dict[str, list[int]]:
        if "messages" in record:
            return self._encode_chat(record["messages"], first_target=0)
        prompt, completion = record.get("prompt", ""), record.get("completion", record.get("text"))
        if isinstance(prompt, list) and isinstance(completion, list):
            return self._encode_chat(prompt + completion, first_target=len(prompt))
        if not isinstance(prompt, str) or not isinstance(completion, str):
            wrong = completion if isinstance(prompt, str) else prompt
            raise BadInput(f"the text is {json.dumps(wrong)[:60]}; it must be a string")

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

    def _encode_chat(self, messages: Any, first_target: int) -> dict[str, list[int]]:
        if not self._template:
            raise BadInput("messages need a chat template, and the tokenizer has none; give text")
        fields = {"role", "content"}
        if (
            not isinstance(messages, list)
            or not messages
            or any(not isinstance(each, dict) or not fields <= each.keys() for each in messages)
        ):
            raise BadInput("messages must be an array of objects with a role and a content")

        text = self._render(messages, prompting=False)
        answers = []  # where the assistant's turns lie in the text
        for i in range(max(first_target, 1), len(messages)):
            if messages[i]["role"] != "assistant":
                continue
            before, after = self._render(messages[:i], True), self._render(messages[: i + 1], False)
            if not (text.startswith(before) and text.startswith(after)):
                raise BadInput(
                    "the chat template rewrites earlier turns, so the assistant's cannot be found; "
                    "give input_ids and labels"
                )
            answers.append((len(before), len(after)))
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        labels = [
            token if any(first < end <= last for first, last in answers) else IGNORED
            for token, (_, end) in zip(encoding.ids, encoding.offsets, strict=True)
        ]
        return {"input_ids": encoding.ids, "labels": labels}

    def _render(self, messages: list[Any], prompting: bool) -> str:
        try:
            text: str = self._template.render(
                messages=messages, add_generation_prompt=prompting, **self._special
            )
        except Exception as error:  # a template can raise anything
            raise BadInput(f"the chat template refuses these messages ({error})") from error
        return text


def _compile(template: str) -> Any:
    """With what transformers gives a template. It is a stranger's code, so it gets a sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **how: json.dumps(
        value, **{"ensure_ascii": False} | how
    )
    # A fixed day, so that the same file gives the same tokens tomorrow.
    jinja.globals.update(raise_exception=refuse, strftime_now=datetime(2025, 1, 1).strftime)
    # transformers' own tags mark the assistant's text, which is found here in another way.
    template = re.sub(r"({%-?\s*)generation(\s*-?%})", r"\1if true\2", template)
    return jinja.from_string(re.sub(r"({%-?\s*)endgeneration(\s*-?%})", r"\1endif\2", template))


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # whatever a library prints is not an answer
    encoder = None
    for line in sys.stdin.buffer:
        request = json.loads(line)
        answer: dict[str, Any] = {}
        try:
            if "download" in request:
                answer["folder"] = download(
                    request["download"], request["revision"], request["config_only"]
                )
            elif encoder is None:
                encoder = Encoder(Path(request["tokenizer"]))
            else:
                answer |= encoder.encode(request["encode"])
        except ImportError as error:
            answer = {"error": f"{error}; pip install {_LIBRARIES}", "bad_input": False}
        except Exception as error:
            answer = {"error": str(error), "bad_input": isinstance(error, BadInput)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
