"""Sharded trainers, judged by definitions and by a base."""

import json
from functools import partial
from pathlib import Path

import pytest
import sharded_trainers
import torch.distributed as dist
from forked import check_by_base, check_ranks, run_ranks
from sharded_trainers import parse, ranks_of, train
from unattended import describe

import twinstep

LAYOUTS = [each for each in sharded_trainers.TRAINERS if each != "plain"]


def check(words):
    options = parse(words.split())
    return check_ranks(partial(train, options), ranks_of(options), steps=2)


def check_by_plain(words, base="plain"):
    options, plain = parse(words.split()), parse(base.split())
    return check_by_base(
        partial(train, options), partial(train, plain), ranks_of(options), ranks_of(plain), steps=2
    )


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    "words",
    [*LAYOUTS, "fsdp2 --bf16", "fsdp1-orig --bf16", "zero3 --bf16", "fsdp2+tp --llama"],
)
def test_each_layout_passes(words):
    result = check(words)
    assert result["verdict"] == "pass", describe(result)
    assert result["warnings"] == []
    assert result["resolution"]["gradient"] < (0.1 if "bf16" in words else 1e-4)
    assert result["oracle"]["model"] == ("reference" if "llama" in words else "own")


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("words", "stage", "hint"),
    [
        ("ddp not-reduced", "gradient", "was not reduced"),
        ("fsdp2 not-reduced", "gradient", "was not reduced"),
        ("fsdp2 norm-of-a-shard", "grad_norm", "the norm of its own shard"),
        ("fsdp2 divided-by-mesh", "gradient", "the size of the mesh dimension dp"),
        ("fsdp1 norm-of-a-shard", "grad_norm", "the norm of rank 0's shard alone"),
        ("fsdp1-orig norm-of-a-shard", "grad_norm", "the norm of rank 0's shard alone"),
        ("tp own-init", "start", "replicas of the weights differ"),
        ("tp summed-again", "gradient", "down.weight alone, the gradient is 2.000 times too large"),
        ("tp replicas-counted", "grad_norm", "each replicated tensor once for every rank"),
        ("fsdp2+tp replicas-counted", "grad_norm", "each replicated tensor once for every rank"),
        ("pipeline not-averaged", "gradient", "the number of micro-batches"),
        ("pipeline norm-of-a-shard", "grad_norm", "the norm of its own shard"),
        ("zero1 norm-of-a-shard", "grad_norm", "the norm of rank 0's shard alone"),
        ("zero2 divided-twice", "gradient", "2.000 times too small"),
        ("zero3 stale-weights --bf16", "state", "are not the master weights"),
    ],
)
def test_each_layout_fails_on_a_fault_of_its_kind(words, stage, hint):
    result = check(words)
    assert result["verdict"] == "fail", describe(result)
    assert result["first_divergence"]["stage"] == stage, describe(result)
    assert hint in (result["first_divergence"]["hint"] or "")


def test_data_parallel_ranks_with_the_same_data_get_a_warning():
    result = check("fsdp2 same-data")
    assert result["verdict"] == "pass", describe(result)
    assert "the same inputs" in result["warnings"][0]["message"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("head", "base"),
    [
        ("fsdp2+tp", "plain"),
        ("fsdp1 --bf16", "ddp"),
        ("fsdp2+pipeline", "plain"),
        ("zero2", "plain"),
    ],
)
def test_a_layout_agrees_with_a_plain_base(head, base):
    result = check_by_plain(head, base)
    assert result["verdict"] == "pass", describe(result)
    assert "data" not in result["not_checked"]
    assert set(result["oracle"].values()) == {"base"}


def test_a_base_knows_which_ranks_should_hold_different_data():
    found = check_by_plain("fsdp2 same-data")["first_divergence"]
    assert found["stage"] == "data"
    assert "number 5 of 8, on rank 1" in found["hint"]


def test_a_sharded_base_is_refused():
    result = check_by_plain("plain", base="fsdp2")
    assert result["reason"] == "base is sharded; it must be plain, in one process or under DDP"


def record_from_python(words, folder):
    trainer = sharded_trainers.TRAINERS[words.split()[0]](parse(words.split()))
    model = getattr(trainer, "engine", trainer.model)
    recorder = twinstep.Recorder(model, trainer.optimizer, folder / "trace", steps=2)
    if trainer.fault == "has-experts":
        model.has_moe_layers = True
        model.step = model.backward = lambda *_: None
    trainer.train()
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(recorder.error))


def errors_of_recorders(words, folder):
    run_ranks(partial(record_from_python, words, folder), 2)
    return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.long
@pytest.mark.parametrize("words", ["fsdp1-orig", "zero1"])
def test_the_recorder_takes_a_sharded_model(words, tmp_path):
    assert errors_of_recorders(words, tmp_path) == ["", ""]
    twinstep.assert_agrees(tmp_path / "trace", require="gradient,update")


def test_a_refusal_is_the_same_sentence_on_every_rank(tmp_path):
    refusal = "DeepSpeed's expert parallelism cannot be followed; turn it off for the check"
    assert errors_of_recorders("zero2 has-experts", tmp_path) == [refusal, refusal]
