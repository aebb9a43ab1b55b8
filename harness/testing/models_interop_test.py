"""Real weights and tokenizers, against transformers."""

import json
import os
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

GSM8K = (
    Path(os.environ.get("TWINSTEP_SHARED", Path(__file__).parents[3] / "shared"))
    / "data/gsm8k-test.jsonl"
)
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def scenario(folder, text):
    (folder / "s.toml").write_text(text)
    return folder / "s.toml"


def mean_loss(model, documents):
    """Of pairs of ids and the number of those that are masked."""
    total = count = 0
    with torch.no_grad():
        for ids, masked in documents:
            logits = model(torch.tensor([ids])).logits[0, masked - 1 : -1]
            targets = torch.tensor(ids[masked:])
            total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
            count += len(targets)
    return total / count


@pytest.fixture
def tokenizer():
    words = ["?", "</s>", "<user>", "<assistant>", "one", "two", "три", "四"]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="?")
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [("llama", torch.float32), ("qwen2", torch.bfloat16), ("mistral", torch.float16)],
)
def test_a_sharded_folder_with_its_tokenizer(twinstep, tmp_path, tokenizer, model_type, dtype):
    torch.manual_seed(1)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **heads, initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.save_pretrained(tmp_path / "model", max_shard_size="8kB")
    tokenizer.save_pretrained(tmp_path / "model")
    assert len(list((tmp_path / "model").glob("model-*.safetensors"))) > 1
    chat = [{"role": "user", "content": "one two"}, {"role": "assistant", "content": "四"}]
    records = [{"text": "one три 四"}, {"prompt": "two two ", "completion": "три"}]
    (tmp_path / "d.json").write_text(json.dumps([*records, {"messages": chat}]))
    file = scenario(tmp_path, 'steps = 2\nmodel.path = "model"\ndata.path = "d.json"')

    result = twinstep("run", file, "--min-time", 0, "--set", "zero.ranks=2")
    assert result["verdict"] == "pass"
    documents = [([4, 6, 7, 1], 1), ([5, 5, 6, 1], 2), ([2, 4, 5, 1, 3, 7, 1], 5)]
    assert result["steps"][0]["loss"] == pytest.approx(mean_loss(model.float(), documents), 1e-5)

    twinstep("train", file, "--out", tmp_path / "out")
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(trained) is type(model)
    assert (tmp_path / "out" / "tokenizer.json").exists()


@pytest.mark.downloads
@pytest.mark.skipif(not GSM8K.exists(), reason=f"there is no {GSM8K}")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_trained_model_from_the_hub(twinstep, tmp_path, name, precision):
    file = scenario(
        tmp_path,
        f"""
        steps = 2
        precision = "{precision}"
        model.name = "{name}"
        batch.documents = 2
        optimizer.lr = 1e-4
        data = {{ path = "{GSM8K}", prompt_field = "question", completion_field = "answer" }}
        """,
    )
    # In bf16 the plain reference's own gradient of SmolLM2's first layer is off by a quarter.
    drowns = "SmolLM2" in name and precision == "bf16"
    result = twinstep("run", file, "--min-time", 0, codes=(0, 5) if drowns else (0,))
    assert result["first_divergence"] is None
    assert result["resolution"]["update"] < 0.01

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    documents = []
    for record in map(json.loads, GSM8K.read_text().splitlines()[:2]):
        ids = tokenizer(record["question"] + record["answer"]).input_ids
        prompt = os.path.commonprefix([ids, tokenizer(record["question"]).input_ids])
        documents.append(([*ids, tokenizer.eos_token_id], len(prompt)))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ours, theirs = result["steps"][0]["loss"], mean_loss(model, documents)
    comparisons = [each for step in result["steps"] for each in step["comparisons"]]
    closest = max(each["error"] / each["allowed"] for each in comparisons if each["allowed"])
    print(f"{name} {precision}: loss {ours:.7f} against {theirs:.7f}; closest {closest:.2f}")
    assert ours == pytest.approx(theirs, 1e-5 if precision == "fp32" else 2**-8)


def test_a_tokenizers_without_offsets_is_refused_with_the_remedy(twinstep, tmp_path, monkeypatch):
    (tmp_path / "tokenizers.py").write_text("class Encoding: ...\nclass Tokenizer: ...\n")
    monkeypatch.setenv("TWINSTEP_PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "d.jsonl").write_text('{"text": "one"}')
    with pytest.raises(AssertionError, match=r"gives no offsets.*pip install 'tokenizers<1'"):
        twinstep("pack", tmp_path / "d.jsonl", "--max-length", 8, "--tokenizer", tmp_path)
