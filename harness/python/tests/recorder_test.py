"""The recorder on hand-written PyTorch loops."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from subjects import VOCABULARY, in_groups, make_documents, make_model, packed, padded, train

import twinstep

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1)


def record(trace, model, optimizer=None, documents=None, recorder=None, **options):
    optimizer = optimizer or adamw(model.parameters())
    with twinstep.Recorder(model, optimizer, trace, **(recorder or {})):
        train(model, optimizer, documents or make_documents(), **options)
    return trace


def stages_compared(result):
    return {each["stage"] for step in result["steps"] for each in step["comparisons"]}


def assert_wholly_agrees(trace):
    result = twinstep.assert_agrees(trace)
    assert stages_compared(result) >= {"gradient", "update"}
    return result


def where_it_diverges(trace):
    divergence = twinstep.check(trace)["first_divergence"]
    return divergence and (divergence["step"], divergence["stage"])


def test_the_lines_of_the_readme(tmp_path, monkeypatch):
    readme = (Path(__file__).parents[3] / "README.md").read_text()
    code = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    assert len(code.strip().splitlines()) < 10
    monkeypatch.chdir(tmp_path)

    def run(**fault):
        model = make_model()
        optimizer = adamw(model.parameters())
        loop = lambda *_: train(model, optimizer, make_documents(), **fault)  # noqa: E731
        exec(code, {"model": model, "optimizer": optimizer, "train": loop})

    run()
    with pytest.raises(AssertionError, match=r"step 1, stage gradient(.|\n)*weighted unequally"):
        run(mean_of_means=True)


@pytest.mark.mostly_long
@pytest.mark.parametrize("collate", [padded, packed])
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 7}),
    ],
)
def test_the_llama_family_passes_against_the_reference(trace, model_type, options, collate):
    record(trace, make_model(model_type, **options), collate=collate)
    result = assert_wholly_agrees(trace)
    assert result["scenario"]["model"]["model_type"] == model_type
    assert result["counts"]["documents"] == 24


def test_a_pack_whose_documents_see_each_other_fails(trace):
    def unmasked(documents):
        batch = packed(documents)
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}

    assert where_it_diverges(record(trace, make_model(), collate=unmasked)) == (1, "loss")


@pytest.mark.mostly_long
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("fault", [False, True])
def test_another_family_is_judged_by_its_own_plain_runs(trace, autocast, fault):
    record(trace, make_model("gpt_neox"), autocast=autocast, mean_of_means=fault)
    assert json.loads((trace / "trace.json").read_text())["model"] == {"model_type": "other"}
    assert where_it_diverges(trace) == ((1, "gradient") if fault else None)


@pytest.mark.long
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3", {"head_dim": 12}),
        ("gemma3_text", {"head_dim": 12, "sliding_window": 6, "sliding_window_pattern": 2}),
        ("phi3", {"pad_token_id": 0, "sliding_window": 9}),
    ],
)
def test_the_program_says_which_models_its_reference_has(trace, model_type, options, autocast):
    record(trace, make_model(model_type, **options), autocast=autocast)
    assert json.loads((trace / "trace.json").read_text())["model"]["model_type"] == model_type
    assert_wholly_agrees(trace)


@pytest.mark.long
@pytest.mark.parametrize("program_at_hand", [True, False])
@pytest.mark.parametrize(("activation", "oracle"), [("silu", "llama"), ("relu", "other")])
def test_the_same_oracle_is_chosen_without_a_program(
    trace, monkeypatch, program_at_hand, activation, oracle
):
    with monkeypatch.context() as patch:
        if not program_at_hand:
            patch.setenv("TWINSTEP_PROGRAM", str(trace / "absent"))
        record(trace, make_model(hidden_act=activation))
    assert assert_wholly_agrees(trace)["scenario"]["model"]["model_type"] == oracle


@pytest.mark.long
def test_the_reference_sees_a_patched_layer_that_was_recorded_without_a_program(trace, monkeypatch):
    model = make_model()
    model.model.norm.variance_epsilon = 0.1
    with monkeypatch.context() as patch:
        patch.setenv("TWINSTEP_PROGRAM", str(trace / "absent"))
        record(trace, model)
    assert where_it_diverges(trace) == (1, "gradient")


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["llama", "gpt_neox"])
def test_weights_in_bf16_pass_on_long_micro_batches(trace, model_type):
    model = make_model(model_type)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    optimizer = adamw(model.parameters())
    with twinstep.Recorder(model, optimizer, trace):
        for _ in range(2):
            ids = torch.randint(8, (64, 64))  # few tokens, so long sums for each
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_wholly_agrees(trace)


@pytest.mark.parametrize("model_type", ["llama", "gpt_neox"])
def test_the_mean_over_documents(trace, model_type):
    model = make_model(model_type)
    optimizer = adamw(model.parameters())
    with twinstep.Recorder(model, optimizer, trace, weighting="sequence"):
        for document in make_documents(4):
            (model(**padded([document])).loss / 4).backward()
        optimizer.step()
    assert_wholly_agrees(trace)


def test_recording_changes_no_bit_and_leaves_no_hook(trace):
    recorded = make_model("gpt_neox")
    plain = copy.deepcopy(recorded)
    clip = torch.nn.utils.clip_grad_norm_
    record(trace, recorded, recorder={"steps": 2})
    train(plain, adamw(plain.parameters()), make_documents())
    assert all(map(torch.equal, recorded.parameters(), plain.parameters()))
    assert len(list(trace.glob("step-*.json"))) == 2
    assert torch.nn.utils.clip_grad_norm_ is clip
    assert not any(module._forward_hooks for module in recorded.modules())


@pytest.mark.long
@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling_is_undone_and_skipped_steps_are_kept(trace, fused):
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=1 / 256)
    record(trace, model, optimizer, make_documents(48), autocast=torch.float16, scaler=scaler)
    counts = assert_wholly_agrees(trace)["counts"]
    assert counts["steps"] > counts["updates"] == 3


@pytest.mark.long
@pytest.mark.parametrize("fault", [False, True])
def test_lora_with_a_rate_for_each_group(trace, fault):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(make_model(), lora)
    groups = [
        {"params": [p for name, p in model.named_parameters() if part in name], "lr": lr}
        for part, lr in (("lora_A", 0.01), ("lora_B", 0.16))
    ]
    record(trace, model, adamw(groups), mean_of_means=fault)
    assert where_it_diverges(trace) == ((1, "gradient") if fault else None)


def test_frozen_tensors_of_a_known_model(trace):
    model = make_model()
    model.model.embed_tokens.requires_grad_(False)
    result = assert_wholly_agrees(record(trace, model))
    tensors = {each["tensor"] for each in result["steps"][0]["comparisons"]}
    assert "lm_head.weight" in tensors
    assert "model.embed_tokens.weight" not in tensors


def test_a_trace_may_begin_in_the_middle_of_a_run(trace):
    model = make_model()
    optimizer = adamw(model.parameters())
    train(model, optimizer, make_documents())
    result = assert_wholly_agrees(record(trace, model, optimizer))
    assert [step["step"] for step in result["steps"]] == [4, 5, 6]


class ForgetfulAdamW(torch.optim.AdamW):
    def zero_grad(self):
        super().zero_grad()
        for state in self.state.values():
            state["exp_avg"].zero_()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, ForgetfulAdamW])
def test_a_model_that_reads_no_text_is_checked(trace, kind):
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Dropout(), torch.nn.Linear(7, 1))
    optimizer = kind(model.parameters())
    with twinstep.Recorder(model, optimizer, trace):
        for _ in range(3):
            model(torch.randn(4, 5)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert where_it_diverges(trace) == ((2, "update") if kind is ForgetfulAdamW else None)
    assert "gradient" in stages_compared(twinstep.check(trace))


@pytest.mark.long
def test_an_unknown_optimizer_is_taken_as_written(trace):
    model = make_model()
    record(trace, model, torch.optim.RMSprop(model.parameters()))
    result = twinstep.assert_agrees(trace, require="gradient,update")
    assert result["oracle"]["optimizer"] == "own"
    assert twinstep.check(trace, require=["optimizer"])["verdict"] == "incomplete"
    with pytest.raises(AssertionError, match="a required stage could not be checked"):
        twinstep.assert_agrees(trace, require="optimizer")


def test_a_model_of_ones_own_with_its_loss_outside(trace):
    model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 8), torch.nn.Linear(8, VOCABULARY))
    optimizer = adamw(model.parameters())
    with twinstep.Recorder(model, optimizer, trace) as recorder:
        for step in range(3):
            ids = torch.randint(VOCABULARY, (4, 11))
            inputs, targets = ids[:, :-1], ids[:, 1:]
            loss = torch.nn.functional.cross_entropy(model(inputs).mT, targets)
            recorder.add_batch(inputs, shift_labels=targets)
            recorder.add_loss(loss * (1.001 if step == 2 else 1))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert where_it_diverges(trace) == (3, "loss")


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "where"),
    [(None, None), ("repeats", (2, "data")), ("masks", (1, "data")), ("rate", (2, "counters"))],
)
def test_a_declared_dataset_and_schedule_are_checked(trace, fault, where):
    model, dataset = make_model(), make_documents()
    optimizer = adamw(model.parameters())
    warmup = 1 if fault == "rate" else 2
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, warmup, 10)
    fed = {
        "repeats": in_groups(dataset, 8)[0] * 3,
        "masks": [each | {"labels": each["input_ids"]} for each in dataset],
    }.get(fault, dataset[::-1])
    declared = {"dataset": dataset, "schedule": twinstep.Schedule("cosine", 0.01, 10, 2)}
    record(trace, model, optimizer, fed, declared, scheduler=scheduler)
    assert where_it_diverges(trace) == where
    if fault is None:
        assert not {"data", "counters"} & set(twinstep.check(trace)["not_checked"])


def test_dropout_is_replayed(trace):
    record(trace, make_model(attention_dropout=0.1))
    assert twinstep.assert_agrees(trace, require="gradient")["resolution"]["gradient"] < 1e-3


def test_no_file_is_lost_to_a_recording(trace):
    record(trace, make_model())
    with pytest.raises(FileExistsError, match="replace=True"):
        record(trace, make_model())
    (trace / "notes.txt").write_text("mine")
    record(trace, make_model(), recorder={"replace": True, "steps": 1})
    assert twinstep.check(trace)["counts"]["steps"] == 1
    (trace / "trace.json").unlink()
    with pytest.raises(FileExistsError, match="holds files and no trace"):
        record(trace, make_model(), recorder={"replace": True})
    assert (trace / "notes.txt").read_text() == "mine"


@pytest.mark.long
@pytest.mark.parametrize("fault", ["none", "local-count"])
def test_ddp_on_two_ranks(trace, script_environment, fault):
    script = Path(__file__).with_name("ddp_loop.py")
    environment = script_environment | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, script, trace, str(rank), fault], env=environment)
        for rank in range(2)
    ]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    assert where_it_diverges(trace) == (None if fault == "none" else (1, "loss"))
    assert len(json.loads((trace / "step-000001.json").read_text())["documents"]) == 8


def test_an_error_in_a_hook_leaves_the_training_running(trace, monkeypatch):
    monkeypatch.delattr("twinstep.capture.step.Step.close")
    recorded = make_model()
    plain = copy.deepcopy(recorded)
    with (
        pytest.warns(RuntimeWarning, match="stopped recording"),
        pytest.raises(twinstep.CannotRecord),
    ):
        record(trace, recorded)
    train(plain, adamw(plain.parameters()), make_documents())
    assert all(map(torch.equal, recorded.parameters(), plain.parameters()))


@pytest.mark.long
@pytest.mark.parametrize("compiled_before", [False, True])
def test_a_compiled_model_is_recorded(trace, compiled_before):
    torch.compiler.reset()
    model = make_model(use_cache=False)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    optimizer, batches = adamw(model.parameters()), torch.randint(VOCABULARY, (4, 2, 9))

    def step(ids):
        compiled(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    if compiled_before:
        step(batches[0])
    with twinstep.Recorder(model, optimizer, trace):
        for ids in batches[1:]:
            step(ids)
    twinstep.assert_agrees(trace, require=["gradient", "update"])


@pytest.mark.parametrize(("divisor", "where"), [(2, None), (1, (1, "gradient"))])
def test_a_loss_of_ones_own_on_numbers_with_two_optimizers(trace, divisor, where):
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2))
    optimizers = [adamw(model[0].parameters()), torch.optim.SGD(model[2].parameters(), 0.1)]
    loss = torch.nn.functional.mse_loss
    with twinstep.Recorder(model, optimizers, trace, loss=loss) as recorder:
        for _ in range(3):
            for inputs, targets in zip(torch.randn(2, 4, 5), torch.randn(2, 4, 2), strict=True):
                recorder.add_targets(targets)
                (loss(model(inputs), targets) / divisor).backward()
            for each in optimizers:
                each.step()
                each.zero_grad()
    assert where_it_diverges(trace) == where
    assert "gradient" not in twinstep.check(trace)["not_checked"]
