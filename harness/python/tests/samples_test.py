"""Data files as people have them, through the program: the rows of samples/expected.tsv."""

import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
from chat_tokenizers import save_tokenizer

SAMPLES = Path(os.environ.get("TWINSTEP_SHARED", Path(__file__).parents[4] / "shared")) / "samples"
pytestmark = pytest.mark.skipif(not SAMPLES.exists(), reason=f"there is no {SAMPLES}")


def program(*words):
    words = [os.environ["TWINSTEP_PROGRAM"], *map(str, words)]
    environment = os.environ | {"TWINSTEP_PYTHON": sys.executable}
    return subprocess.run(words, capture_output=True, text=True, check=False, env=environment)


@pytest.fixture
def count(tmp_path):
    def documents_tokens_targets(data, *flags):
        done = program("pack", data, "--max-length=4096", "--json", tmp_path / "r.json", *flags)
        assert done.returncode == 0, done.stderr
        result = json.loads((tmp_path / "r.json").read_text())
        return result["documents"], result["tokens"], result["targets"]

    return documents_tokens_targets


@pytest.fixture
def tokenizer(tmp_path):
    return save_tokenizer(tmp_path / "t", (SAMPLES / "tools_chat_template.jinja").read_text())


def lines_of(name):
    return [json.loads(line) for line in (SAMPLES / name).read_text().splitlines()]


def expected(tokenizer, records):
    tokens = targets = 0
    for record in records:
        messages, tools = record["messages"], record.get("tools")

        def length(turns, tools=tools, **options):
            return len(tokenizer.apply_chat_template(turns, tools=tools, **options)["input_ids"])

        tokens += length(messages)
        for i, turn in enumerate(messages):
            if turn["role"] == "assistant":
                targets += length(messages[: i + 1]) - length(messages[:i], add_generation_prompt=1)
    return len(records), tokens, targets


def test_tokens_and_tables(count):
    assert count(SAMPLES / "completion_mask.jsonl") == (1, 6, 2)
    assert count(SAMPLES / "seq_lengths.jsonl") == (2, 6, 4)
    assert count(SAMPLES / "capital-header.csv") == (1, len("Two and two?Four.") + 1, 6)
    refused = program("pack", SAMPLES / "stray-quotes.tsv", "--max-length=99")
    assert refused.returncode == 2
    assert "stray-quotes.tsv:2: the quotation mark" in refused.stderr


def test_alpacas_input_is_part_of_the_prompt(count):
    records = json.loads((SAMPLES / "alpaca.json").read_text())
    prompts = ["\n\n".join(filter(None, (each["instruction"], each["input"]))) for each in records]
    targets = sum(len(each["output"]) + 1 for each in records)
    right = (3, len("".join(prompts)) + targets, targets)
    assert count(SAMPLES / "alpaca.json") == right
    named = ["--prompt-field=instruction", "--completion-field=output"]
    assert count(SAMPLES / "alpaca.json", *named) == right


def test_chats_in_every_format_are_read_alike(count, tokenizer, tmp_path):
    records = lines_of("messages.jsonl")
    saved = datasets.Dataset.from_list(records)
    datasets.DatasetDict(test=saved.take(1), train=saved).save_to_disk(
        tmp_path / "saved", num_shards={"test": 1, "train": 2}
    )
    (tmp_path / "all").mkdir()
    for i, name in enumerate(("messages.jsonl", "messages.parquet", "sharegpt.json")):
        (tmp_path / "all" / f"{i}-{name}").symlink_to(SAMPLES / name)
    flags = ["--tokenizer", tmp_path / "t"]
    assert count(tmp_path / "all", *flags) == expected(tokenizer, records * 3)
    assert count(tmp_path / "saved", *flags) == expected(tokenizer, records)


def test_human_and_gpt_are_user_and_assistant(count, tokenizer, tmp_path):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    found = count(SAMPLES / "chat-rolegpt.jsonl", "--tokenizer", tmp_path / "t")
    assert found == expected(tokenizer, [{"messages": chat}])


def test_an_agents_call_is_a_target(count, tokenizer, tmp_path):
    [record] = lines_of("agent_roles.jsonl")
    question, call, response, answer = record["messages"]
    function = json.loads(call["content"])
    function["arguments"] = json.dumps(function["arguments"])
    call = {"role": "assistant", "tool_calls": [{"function": function}]}
    messages = [question, call, response | {"role": "tool"}, answer]
    found = count(SAMPLES / "agent_roles.jsonl", "--tokenizer", tmp_path / "t")
    assert found == expected(
        tokenizer, [{"messages": messages, "tools": json.loads(record["tools"])}]
    )


def test_a_misspelled_role_is_named(tokenizer, tmp_path):
    (tmp_path / "d").write_text((SAMPLES / "messages.jsonl").read_text().replace("sist", "ist", 1))
    done = program("pack", tmp_path / "d", "--max-length=999", "--tokenizer", tmp_path / "t")
    assert 'the role "asistant" are not trained on' in done.stdout


def test_tools_reach_the_template(count, tokenizer, tmp_path):
    save_tokenizer(tmp_path / "other", "<|im_start|><|im_end|>")
    flags = ["--tokenizer", tmp_path / "other"]
    flags += ["--chat-template", SAMPLES / "tools_chat_template.jinja"]
    found = count(SAMPLES / "openai_tool_calls.jsonl", *flags)
    assert found == expected(tokenizer, lines_of("openai_tool_calls.jsonl"))
