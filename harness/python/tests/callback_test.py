"""The Trainers of transformers and TRL, unmodified."""

import subprocess
from pathlib import Path

import pytest
import tokenizers
import transformers
from subjects import VOCABULARY, make_documents, make_model
from trainer_loop import arguments_for, record_trainer

import twinstep

HERE = Path(__file__).parent


@pytest.mark.mostly_long
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_current_trainer_passes_on_masked_prompts(trace, precision):
    record_trainer(trace, bf16=precision == "bf16")
    result = twinstep.assert_agrees(trace)
    assert result["scenario"]["precision"] == precision
    assert result["counts"]["documents"] == 24
    assert not {"data", "gradient", "update", "counters"} & set(result["not_checked"])


@pytest.mark.downloads
def test_the_trainer_of_4_45_2_is_caught_at_step_1(trace, script_environment):
    environment = [HERE.parents[2] / "ci" / "environment", "old-trainer"]
    python = Path(subprocess.check_output(environment, text=True).strip(), "bin", "python")
    subprocess.run([python, HERE / "trainer_loop.py", trace], env=script_environment, check=True)
    divergence = twinstep.check(trace)["first_divergence"]
    print(divergence)
    assert (divergence["step"], divergence["stage"]) == (1, "gradient")
    assert "weighted unequally" in divergence["hint"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("strategy", "masked", "finding"),
    [
        (None, True, None),
        (None, False, "labels before the shift"),
        ("bfd", True, None),
        ("bfd", False, None),
        ("wrapped", True, "cut, joined"),
    ],
)
def test_trl(trace, strategy, masked, finding):
    import datasets
    import trl

    words = tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    )
    documents = [
        each if masked else {"input_ids": each["input_ids"]} for each in make_documents(96)
    ]
    packing = {"packing": True, "packing_strategy": strategy} if strategy else {}
    trl.SFTTrainer(
        make_model(),
        trl.SFTConfig(**arguments_for(trace), **packing, max_length=48, bf16=False),
        train_dataset=datasets.Dataset.from_list(documents),
        processing_class=tokenizer,
        callbacks=[twinstep.RecorderCallback(trace, dataset=documents)],
    ).train()
    divergence = twinstep.check(trace)["first_divergence"]
    assert finding in divergence["hint"] if finding else divergence is None


@pytest.mark.long
@pytest.mark.parametrize(("key", "stage"), [("loss", "loss"), ("grad_norm", "grad_norm")])
def test_what_a_trainer_logs_is_checked(trace, monkeypatch, key, stage):
    log = transformers.Trainer.log

    def log_wrongly(trainer, logs, *rest):
        log(trainer, logs | {key: 1.01 * logs[key]} if key in logs else logs, *rest)

    monkeypatch.setattr(transformers.Trainer, "log", log_wrongly)
    record_trainer(trace, logging_steps=1)
    assert twinstep.check(trace)["first_divergence"]["stage"] == stage
