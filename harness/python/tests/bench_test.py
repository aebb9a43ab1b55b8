"""`bench -- COMMAND`, and where `gate --judge` says that time went, on a virtual clock."""

import json
import shlex
import sys

import pytest
from commands import HERE, TORCHRUN
from timed_script import LAYERS, LENGTHS, VOCABULARY

pytestmark = pytest.mark.mostly_long
SCRIPT = [HERE / "timed_script.py", "clock=virtual"]
WIDTH, TOKENS, STEPS = 32, sum(LENGTHS), 2
# Multiply-adds of a forward pass.
LINEAR = 12 * WIDTH**2 * TOKENS
ATTENTION = 2 * WIDTH * sum(each * (each + 1) // 2 for each in LENGTHS)
HEAD = WIDTH * VOCABULARY * (TOKENS - len(LENGTHS))
NEEDED = 6 * STEPS * (LAYERS * (LINEAR + ATTENTION) + HEAD)


@pytest.fixture
def bench(program):
    def run(*words, launcher=(sys.executable,)):
        options = ("--steps", STEPS, "--peak-tflops", 1)
        code, result, done = program("bench", *options, "--", *launcher, *SCRIPT, *words)
        assert code == 0, done.stderr
        assert not result["notices"]
        return result

    return run


def test_a_padded_script_is_counted_and_its_loader_is_timed(bench):
    result = bench("slow=loader")
    assert int(result["flops"]["needed"]) == NEEDED
    assert result["padding"] == pytest.approx(1 - TOKENS / (len(LENGTHS) * max(LENGTHS)))
    assert result["counts"]["shared_tokens"] == STEPS * 3 * (len(LENGTHS) - 1)
    speed = result["speed"]
    assert speed["tokens_per_second"] * speed["step_seconds"] == pytest.approx(TOKENS)
    assert speed["phase_seconds"]["data"] == pytest.approx(0.01, rel=1e-3)


@pytest.mark.long
def test_its_packed_twin_needs_the_same_and_executes_what_was_predicted(bench):
    result = bench("layout=packed", "slow=optimizer")
    assert (int(result["flops"]["needed"]), result["padding"]) == (NEEDED, 0)
    padded = bench()
    predicted = int(padded["flops"]["executed"]) * (1 - padded["savings"]["flattening"]["share"])
    assert int(result["flops"]["executed"]) == pytest.approx(predicted)
    assert result["speed"]["phase_seconds"]["update"] == pytest.approx(0.01, rel=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("way", ["reentrant", "saved"])
def test_recomputation_is_executed_and_not_needed(bench, way):
    result = bench(f"recompute={way}")
    assert int(result["flops"]["needed"]) == NEEDED
    assert 0.15 < result["savings"]["recomputation"]["share"] < 0.25


@pytest.mark.long
def test_frozen_weights_cost_only_the_gradients_that_pass_through_them(bench):
    up = down = LINEAR // 3
    backward = up + 2 * down + HEAD  # up's weight; both of down's; the head's input
    forward = LAYERS * (LINEAR + ATTENTION) + HEAD
    assert int(bench("frozen=1")["flops"]["needed"]) == 2 * STEPS * (forward + backward)


@pytest.mark.long
@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_ranks_add_up(bench, way):
    result = bench(f"ranks={way}", launcher=TORCHRUN)
    assert (result["ranks"], int(result["flops"]["needed"])) == (2, 2 * NEEDED)
    assert result["counts"]["tokens"] == 2 * STEPS * TOKENS
    assert result["speed"]["phase_seconds"]["communication"] > 0


@pytest.mark.long
def test_files_stay_and_a_script_without_text_is_counted(program, script, tmp_path):
    (tmp_path / "kept").write_text("old")
    code, result, _ = program("bench", *script("Path('kept').write_text('new')\ntrain(5)"))
    assert (code, (tmp_path / "kept").read_text()) == (0, "old")
    assert int(result["flops"]["needed"]) == 3 * 2 * 2 * 6 * 4 * 5
    assert result["padding"] is result["speed"]["tokens_per_second"] is None


@pytest.mark.long
@pytest.mark.parametrize(
    "loop",
    [
        "for _ in range(5):\n    train(1)\n    next(model.parameters()).data.mul_(0.9)",
        "for _ in range(5):\n    optimizer = torch.optim.SGD(model.parameters())\n    train(1)",
        "train(5, torch.jit.script(model))",
    ],
    ids=["a weight's data", "new optimizers", "TorchScript"],
)
def test_less_plain_loops_are_timed_and_counted(program, script, loop):
    code, result, _ = program("bench", *script(loop))
    assert code == 0, result["reason"]
    assert int(result["flops"]["executed"]) == 3 * 2 * 2 * 6 * 4 * 5


@pytest.mark.long
@pytest.mark.parametrize(
    ("code", "words"),
    [("train(2)", "at least 3 updates"), ("", "ended without training"), ("1 / 0", "ZeroDivision")],
)
def test_a_script_that_cannot_be_timed_says_why(program, script, code, words):
    status, result, _ = program("bench", *script(code))
    assert status == 4
    assert words in result["reason"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("slow", "phase"), [("blocks.1.mlp.2", "forward"), ("blocks.2.qkv:backward", "backward")]
)
@pytest.mark.timed
def test_a_gate_places_a_slow_module(program, tmp_path, slow, phase):
    base = shlex.join(map(str, [sys.executable, *SCRIPT, "steps=12"]))
    commands = ("--base-command", base, "--head-command", f"{base} slow={slow}")
    files = ("--report", "page.html", "--markdown", "comment.md")
    code, result, done = program("gate", "--judge", "--steps", 1, *commands, *files)
    changes, module = result["gate"]["time_changes"], slow.partition(":")[0]
    assert code == 3, json.dumps(result["gate"])
    for each in result["gate"]["scripts"].values():  # without the padding, as bench counts
        assert each["tokens_per_second"] * each["step_seconds"] == pytest.approx(TOKENS)
        flops = each["needed_flops_per_second"] * each["step_seconds"]
        assert flops == pytest.approx(NEEDED / STEPS)
    assert (changes["phases"][0]["name"], changes["modules"][0]["name"]) == (phase, module)
    for text in (done.stdout, *((tmp_path / each).read_text() for each in files[1::2])):
        assert module in text
