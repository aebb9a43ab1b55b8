"""`check --base` and `gate --judge`, on real processes."""

import os
import re
import shlex
import sys

import pytest
from commands import HERE, TORCHRUN, is_running
from unattended import describe

import twinstep

PYTHON = shlex.quote(sys.executable)
SEEDED = "torch.manual_seed(0)\n"


@pytest.mark.long
def test_a_kept_trace_holds_base_too(check, script, tmp_path):
    words = script(SEEDED + "optimizer = torch.optim.RMSprop(model.parameters())\ntrain(3)")
    code, result, _ = check("--out", "kept", "--base", f"{PYTHON} train.py", *words)
    assert code == 0, describe(result)
    again = twinstep.check(tmp_path / "kept")
    assert (again["resolution"], again["oracle"]) == (result["resolution"], result["oracle"])


@pytest.mark.long
def test_the_operator_that_has_no_fp64_is_named(check, script):
    words = script("""
@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * torch.from_numpy(x.detach().numpy().astype("float32", casting="safe"))
twice.register_autograd(lambda _, gradient: 2 * gradient)
model.register_forward_hook(lambda module, inputs, output: twice(output))
torch.manual_seed(0)
train(3)
""")
    code, result, _ = check("--base", f"{PYTHON} train.py", *words)
    assert code == 5, describe(result)
    assert "because of the operator mine::twice" in result["reason"]


@pytest.mark.long
@pytest.mark.parametrize(
    "words", ["mask", "mask siblings", "mask positions", "cache", "cache detached"]
)
def test_a_script_that_shares_prompts_is_judged_against_its_plain_base(check, words):
    command = [sys.executable, str(HERE / "shared_prompts.py")]
    base = shlex.join([*command, "plain"])
    code, result, _ = check("--base", base, "--", *command, *words.split())
    assert code == (1 if " " in words else 0), describe(result)


MISHAPS = {
    "dies": "os.kill(os.getpid(), 9)",
    "waits": "__import__('time').sleep(600)",
    "spins": "exec('while True: pass')",
}


@pytest.mark.long
@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize("side", ["head", "base"])
@pytest.mark.timed
def test_a_rank_that_dies_or_hangs_ends_the_check(check, script, side, mishap):
    script(f"""
torch.distributed.init_process_group("gloo")
sys.stderr.write(f"pid {{os.getpid()}} pid {{os.getppid()}}\\n")
ddp = torch.nn.parallel.DistributedDataParallel(model)
torch.manual_seed(torch.distributed.get_rank())
train(1, ddp)
if sys.argv[1] == "{side}" and torch.distributed.get_rank() == 1:
    {MISHAPS[mishap]}
train(9, ddp)
""")
    base = shlex.join([*TORCHRUN, "train.py", "base"])
    timeout = ["--timeout", 25] * (mishap != "dies")
    code, result, done = check(*timeout, "--base", base, "--", *TORCHRUN, "train.py", "head")
    assert code == 4, describe(result)
    assert result["reason"].startswith("base: ") == (side == "base")
    assert ("hangs" in result["reason"]) == (mishap != "dies")
    pids = re.findall(r"pid (\d+)", done.stderr)
    assert pids and not any(map(is_running, pids))


def gate(program, *words):
    commands = ("--base-command", f"{PYTHON} train.py 1", "--head-command", f"{PYTHON} train.py 2")
    return program("gate", "--judge", "--steps", 1, *commands, *words)


TOKENS = """
torch.manual_seed(0)
model = torch.nn.Embedding(5, 5)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
parts = int(sys.argv[1])
for _ in range(20):
    for ids in torch.randint(5, (4, 7)).chunk(parts):
        (torch.nn.functional.cross_entropy(model(ids).mT, ids) / {}).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.long
def test_a_gate_does_not_time_a_head_that_is_wrong(program, script):
    script(TOKENS.format(1))
    code, result, done = gate(program, "--accept", "not-trained")
    assert (code, result["first_divergence"]["stage"]) == (1, "gradient")
    assert "--accept not-trained" in done.stdout.partition("repeat:")[2]
    assert "gate" not in result


@pytest.mark.long
@pytest.mark.parametrize("alone", [False, True])
def test_a_gate_shows_both_scripts(program, script, tmp_path, alone):
    # An abstract socket stands for a port that both need.
    lock = f"import socket\n(held := socket.socket(socket.AF_UNIX)).bind('\\x00{os.getpid()}')"
    script(lock * alone + TOKENS.format("parts"))
    # The limit lets the first few samples decide, whatever the times are.
    code, result, done = gate(program, "--max-slowdown", "100000%", "--report", "page.html")
    assert code == 0, describe(result)
    for each in result["gate"]["scripts"].values():
        assert each["tokens_per_second"] * each["step_seconds"] == pytest.approx(4 * 7)
        assert each["peak_resident_bytes"] > 2**20
    assert any("side by side" in each for each in result["notices"]) == alone
    assert "tokens/s" in done.stdout
    assert "Peak memory of a rank" in (tmp_path / "page.html").read_text()
