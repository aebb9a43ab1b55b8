"""`check --base`: one script as the oracle of another."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from forked import check_by_base
from loop_pairs import FAULTS, Loop, check_pair, draw_varied
from torch import nn
from unattended import describe

from twinstep.replay.base.matching import nearest_name

FAST = Loop(fast=True, micro_batches=2)


def divergence(result):
    assert result["verdict"] == "fail", describe(result)
    return result["first_divergence"]


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    "changes",
    [
        {"loss": "policy", "optimizer": "rmsprop", "model": "recurrent"},
        {"loss": "preference", "optimizer": "muon", "precision": "autocast"},
        {"loss": "distillation", "optimizer": "lion", "model": "convolution", "precision": "fp16"},
        {"precision": "bf16", "divides_later": True, "clip": "torch"},
    ],
    ids=str,
)
def test_any_model_loss_and_optimizer_is_decided(changes):
    result = check_pair(replace(FAST, **changes))
    assert result["verdict"] == "pass", describe(result)
    assert result["resolution"]["gradient"] < (0.1 if "precision" in changes else 1e-4)
    assert not {"data", "start"} & set(result["not_checked"])


@pytest.mark.mostly_long
@pytest.mark.parametrize(("fault", "stage"), FAULTS.items())
def test_a_fault_shows_in_its_stage(fault, stage):
    found = divergence(check_pair(replace(FAST, fault=fault, clip="torch"), runs=2))
    assert found["stage"] == stage
    assert {
        "not-divided": "2.000 times too large, which equals the number of micro-batches",
        "one-tensor": "alone, the gradient is 1.500 times too large",
        "stale-batch": "head saw 8 documents that base did not: number 1 of 8 (9 tokens: ",
        "rate": "its lr is 0.005, and base's 0.01",
        "left-out": "base trains it",
    }[fault] in found["hint"]


@pytest.mark.mostly_long
@pytest.mark.parametrize(("ours", "theirs"), [("own", "torch"), ("torch", "own"), ("own", "own")])
def test_clipping_by_a_scripts_own_code_hides_no_factor(ours, theirs):
    head = replace(FAST, clip=ours)
    assert check_pair(head, head.plain(clip=theirs), runs=2)["verdict"] == "pass"
    wrong = check_pair(replace(head, fault="not-divided"), head.plain(clip=theirs), runs=2)
    assert divergence(wrong)["stage"] == "gradient"


def test_own_clipping_hides_no_division():
    result = check_pair(replace(FAST, clip="own", divides_later=True), runs=2)
    assert result["verdict"] == "pass", describe(result)


def test_another_threshold_fails_where_it_bites_and_warns_where_it_does_not():
    head = replace(FAST, clip="torch")
    found = divergence(check_pair(head, head.plain(max_norm=0.05), runs=2))
    assert (found["stage"], found["quantity"]) == ("update", "clipping")
    idle = check_pair(replace(head, max_norm=100), head.plain(max_norm=200), runs=2)
    assert idle["warnings"][0]["message"] == "head clips the gradient at 100, and base at 200"


@pytest.mark.long
@pytest.mark.parametrize(("optimizer", "verdict"), [("adamw", "pass"), ("rmsprop", "incomplete")])
def test_later_steps_take_heads_optimizer_state(optimizer, verdict):
    head = replace(FAST, optimizer=optimizer, precision="autocast")
    result = check_pair(head, skip=2, steps=2)
    assert result["verdict"] == verdict, describe(result)


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.out = nn.Linear(4, 12, bias=False), nn.Parameter(torch.randn(6, 3))

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return (gate.sigmoid() * up) @ self.out


class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(4, 6, bias=False) for _ in range(2))
        self.down = nn.Linear(6, 3, bias=False)

    def forward(self, x):
        return self.down(self.gate(x).sigmoid() * self.up(x))


def regress(model_class, after_step=None):
    model, data = model_class(), torch.Generator().manual_seed(0)  # with unseeded weights
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(3):
        (model(torch.randn(5, 4, generator=data)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        for each in model.parameters() if after_step else ():
            each.data.mul_(after_step)


MAP = """
def to_base(head):
    gate, up = head["both.weight"].chunk(2)
    return {{"gate.weight": {}, "up.weight": {}, "down.weight": head["out"].T}}
"""


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("halves", "verdict", "words"),
    [
        (("gate", "up"), "pass", ""),
        (("up", "gate"), "fail", ""),
        (("2 * gate", "up"), "error", "the map computes with gate.weight"),
        (("gate.T", "up"), "error", "the map gives gate.weight [4, 6], and base has [6, 4]"),
        (None, "error", "head's out [6, 3] and 1 more, nor for base's gate.weight [6, 4]"),
    ],
)
def test_a_map_matches_renamed_fused_and_transposed_tensors(halves, verdict, words, tmp_path):
    (tmp_path / "map.py").write_text(MAP.format(*halves or "ab"))
    given = {"map": f"{tmp_path}/map.py:to_base"} if halves else {}
    result = check_by_base(partial(regress, Fused), partial(regress, Apart), runs=2, **given)
    assert result["verdict"] == verdict, describe(result)
    assert words in (result["reason"] or "")


@pytest.mark.parametrize(("theirs", "verdict"), [(0.9, "pass"), (0.8, "fail"), (None, "fail")])
def test_what_a_script_does_to_the_weights_between_updates_is_judged(theirs, verdict):
    result = check_by_base(partial(regress, Apart, 0.9), partial(regress, Apart, theirs), runs=2)
    assert result["verdict"] == verdict, describe(result)
    assert verdict == "pass" or divergence(result)["stage"] == "start"


def test_names_match_through_prefixes():
    names = ["model.norm.weight", "model.layers.0.norm.weight", "stage1.head.weight"]
    assert nearest_name("norm.weight", names) == names[0]
    assert nearest_name("net._orig_mod.model.layers.0.norm.weight", names) == names[1]
    assert nearest_name("net.head.weight", names) == names[2]
    assert nearest_name("other.weight", names) is None
    assert nearest_name("0.weight", ["stage0.0.weight", "stage1.0.weight"]) is None


def reinforce(parts, seed):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, 8), nn.Linear(8, 7))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(seed)
    for _ in range(3):
        for prompts in torch.arange(6).view(6, 1).chunk(parts):
            with torch.no_grad():
                actions = torch.multinomial(model(prompts)[:, 0].softmax(-1), 1)
            chosen = model(prompts)[:, 0].log_softmax(-1).gather(1, actions)
            (-(chosen * (actions - 3)).sum() / 6).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(("parts", "verdict"), [(1, "pass"), (2, "incomplete")])
def test_samples_are_replayed_or_else_nothing_fails(parts, verdict):
    result = check_by_base(partial(reinforce, parts, 1), partial(reinforce, 1, 2), runs=2)
    assert result["verdict"] == verdict, describe(result)


def self_train(parts, seed, temperature=1.0):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, pad_token_id=0, **sizes)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(seed)
    for _ in range(2):
        for prompts in torch.tensor([[3, 4], [3, 4], [5, 6], [7, 8]]).chunk(parts):
            ids = model.generate(prompts, do_sample=True, max_new_tokens=5, temperature=temperature)
            labels = ids.masked_fill(ids == 0, -100)
            model(ids, labels=labels, num_items_in_batch=24).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_generations_are_found_by_their_prompts():
    result = check_by_base(
        partial(self_train, 4, 1), partial(self_train, 1, 2, 0.5), runs=2, steps=2
    )
    assert result["verdict"] == "pass", describe(result)
    assert "base was given head's samples in place of its own" in result["notices"]
    assert "temperature" in result["warnings"][0]["message"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("seed", "index"),
    [(266410, 40), (266410, 60), (577123, 92), (812890, 17), (812890, 14)],
    ids=[
        *("a critic's waste is not divided", "two models by hand", "NAdam rounds bf16 twice"),
        *("a decay cancels a bf16 gradient", "an LSTM draws time first"),
    ],
)
def test_varied_pairs_that_are_hard_to_judge_do_not_fail(seed, index):
    result = check_pair(*draw_varied(seed, index, faulty=False))
    assert result["verdict"] in ("pass", "incomplete"), describe(result)
    assert "gradient" not in result["not_checked"]
