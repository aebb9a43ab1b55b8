"""Chats under real models' templates, which TRL ships."""

import re
from importlib.metadata import distribution
from itertools import groupby

import pytest
from chat_tokenizers import save_tokenizer

from twinstep.data.chats import IGNORED, ChatEncoder
from twinstep.data.errors import BadInput

TEMPLATES = distribution("trl").locate_file("trl/chat_templates")
CHAT = [
    {"role": "user", "content": "Q1"},
    {"role": "assistant", "content": "A1"},
    {"role": "user", "content": "Q2"},
    {"role": "assistant", "content": "A2"},
]
PLAIN = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"


def encode(folder, template, messages=CHAT, targets=(1, 3), **arguments):
    """The text of each run of targets. The tokens must be transformers' own."""
    tokenizer = save_tokenizer(folder, template)
    found = ChatEncoder(folder, None).encode(messages, list(targets), arguments)
    assert found["input_ids"] == tokenizer.apply_chat_template(messages, **arguments)["input_ids"]
    runs = groupby(found["labels"], lambda label: label != IGNORED)
    return [tokenizer.decode(list(run)) for wanted, run in runs if wanted]


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("olmo3_instruct", ["A1<|im_end|>", "A2</s>"]),
        ("deepseek_r1_distill", [f"A{n}<｜end▁of▁sentence｜>" for n in (1, 2)]),  # noqa: RUF001
        ("phi3", ["A1<|end|>\n", "A2<|end|>\n</s>"]),
        ("phi4_mini", ["A1<|end|>", "A2<|end|></s>"]),
        ("qwen3", ["A1<|im_end|>\n", "<think>\n\n</think>\n\nA2<|im_end|>\n"]),
        ("llama3", ["A1<|eot_id|>", "A2<|eot_id|>"]),
        ("gemma3", ["A1<end_of_turn>\n", "A2<end_of_turn>\n"]),
    ],
)
def test_the_targets_are_the_answers_with_their_end_marks(tmp_path, name, answers):
    assert encode(tmp_path, (TEMPLATES / f"{name}.jinja").read_text()) == answers


def test_a_templates_own_marks_decide_but_for_turns_that_are_not_trained(tmp_path):
    template = re.sub("{{ m.content }}", r"{% generation %}\g<0>{% endgeneration %}", PLAIN)
    assert encode(tmp_path, template, targets=[3]) == ["A2"]
    marked = (TEMPLATES / "qwen2_5_training.jinja").read_text()
    assert encode(tmp_path, marked) == ["A1<|im_end|>\n", "A2<|im_end|>\n"]


@pytest.mark.parametrize(
    ("written", "given", "expected"),
    [
        ("'f ' + call.function.arguments", {"x": "é"}, 'f {"x": "é"}'),
        ("call.function.arguments | items | first | join('=')", '{"x": 1}', "x=1"),
    ],
)
def test_a_calls_arguments_take_the_form_that_the_template_wants(
    tmp_path, written, given, expected
):
    calls = "{% for call in m.tool_calls or [] %}{{ " + written + " }}{% endfor %}"
    tokenizer = save_tokenizer(tmp_path, PLAIN.replace("<|end|>", calls + "<|end|>"))
    call = {"function": {"name": "f", "arguments": given}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    labels = ChatEncoder(tmp_path, None).encode([CHAT[0], turn], [1], {})["labels"]
    trained = tokenizer.decode([label for label in labels if label != IGNORED])
    assert trained == f"<|turn|>assistant:{expected}<|end|>"


def test_what_a_template_would_drop_is_refused_by_name(tmp_path):
    with pytest.raises(BadInput, match="leaves out tools"):
        encode(tmp_path, PLAIN, tools=[{"type": "function"}])
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]}
    with pytest.raises(BadInput, match="leaves out tool_calls"):
        encode(tmp_path, PLAIN, [CHAT[0], call], targets=[1])
    qwen = (TEMPLATES / "qwen3.jinja").read_text()
    with pytest.raises(BadInput, match="leaves out thinking"):
        encode(tmp_path, qwen, [CHAT[0], CHAT[1] | {"thinking": "T"}], targets=[1])
    with pytest.raises(BadInput, match="leaves out the content of the role developer"):
        encode(tmp_path, qwen, [{"role": "developer", "content": "D"}, *CHAT], targets=[2])
    # By its design, this template keeps only the last turn's reasoning.
    earlier = [CHAT[0], CHAT[1] | {"reasoning_content": "T"}, *CHAT[2:]]
    assert encode(tmp_path, qwen, earlier)[0] == "A1<|im_end|>\n"
