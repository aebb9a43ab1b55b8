"""`twinstep check -- COMMAND`, on real processes."""

import re
import subprocess
import sys

import pytest
from commands import HERE, TORCHRUN, TRAINERS, is_running
from forked import check_script
from unattended import describe

import twinstep

HABITS = (
    *("plain", "closure", "direct-forward", "loss-outside", "compiled", "validation-with-grad"),
    *("eps-zero", "clip-then-log", "clip-by-group", "clip-by-value", "clip-max-norm", "dropout"),
    "bf16-weights",
)


@pytest.mark.skipif(not TRAINERS.exists(), reason="needs the shared trainers")
@pytest.mark.parametrize("broken", [False, True])
@pytest.mark.parametrize(
    ("words", "stage", "finding"),
    [
        ("label_smoothing_accumulation.py", "gradient", "4.000 times too large"),
        ("lora_reentrant_checkpoint.py", "gradient", "get no gradient"),
        ("norm_kernel_no_weight_gradient.py --qwen3", "gradient", "norm.weight"),
        ("moe_balance_loss_no_gradient.py", "gradient", "mlp.gate.weight"),
        ("dpo_accumulation_unscaled.py", "gradient", "4.000 times too large"),
        ("muon_not_orthogonalised.py", "update", "SGD without momentum"),
        pytest.param(
            "fsdp_clips_by_local_norm.py",
            "grad_norm",
            "the norm of its own shard",
            marks=pytest.mark.long,
        ),
        ("head_left_out_of_optimizer.py", None, "lm_head.weight"),
        ("bf16_updates_round_away.py", None, "model.norm.weight"),
        *((f"loop_habits.py {each}", "gradient", "4.000 times too large") for each in HABITS[:-1]),
        ("loop_habits.py bf16-weights", "update", "uphill"),
    ],
)
def test_the_shared_trainers(check, words, stage, finding, broken):
    file, *arguments = words.split()
    command = TRAINERS / file, *arguments, *["--broken"] * broken
    result = check("--", sys.executable, *command)[1] if "fsdp" in file else check_script(*command)
    assert result["verdict"] == ("fail" if broken and stage else "pass"), describe(result)
    if broken and stage:
        assert result["first_divergence"]["stage"] == stage, describe(result)
        assert finding in describe(result)
        return
    warned = [each["tensor"] for each in result["warnings"]]
    assert finding in warned if broken else not warned or "bf16-weights" in words


@pytest.mark.skipif(not TRAINERS.exists(), reason="needs the shared trainers")
def test_late_steps_of_a_run_that_learns_by_heart_in_bf16(check):
    code, result, _ = check("--skip", 316, "--", sys.executable, TRAINERS / "overfit_in_bf16.py")
    assert (code, [each["step"] for each in result["steps"]]) == (0, [317, 318, 319]), describe(
        result
    )


@pytest.mark.parametrize(
    ("name", "verdict", "words"),
    [
        ("smoothing-accumulated", "fail", "4.000 times too large"),
        ("mixture", "pass", ""),
        ("balanced-accumulated", "fail", "mlp.gate.weight"),
        ("sft-with-lora", "pass", ""),
        ("dpo", "pass", ""),
        ("grpo", "incomplete", "policy gradient"),
        ("lightning", "pass", ""),
    ],
)
def test_stock_trainers(name, verdict, words):
    result = check_script(HERE / "stock_trainers.py", name)
    assert result["verdict"] == verdict, describe(result)
    assert words in describe(result)
    if verdict == "pass" and name != "lightning":  # what a Trainer logs
        assert not {"loss", "grad_norm"} & set(result["not_checked"])


def test_it_ends_every_process_before_the_script_can_save(check, script, tmp_path):
    words = script("""
import subprocess
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
Path("pids").write_text(f"{os.getpid()} {child.pid}")
print("the script's own words")
train(3)
Path("model.pt").touch()
""")
    code, result, done = check("--out", "kept", "--markdown", "comment.md", "--keep-files", *words)
    assert code == 0, describe(result)
    assert not any(map(is_running, (tmp_path / "pids").read_text().split()))
    assert not (tmp_path / "model.pt").exists()
    assert "own words" in done.stderr
    assert "own words" not in done.stdout
    assert "recording update 3 of 3" in done.stderr
    for text in (done.stdout, (tmp_path / "comment.md").read_text()):
        first = text.splitlines()[0]
        assert all(
            each in first for each in ("gradient and update", "its own code (model)", "% of error")
        )
    assert twinstep.check(tmp_path / "kept")["resolution"] == result["resolution"]
    assert check("--out", "kept", *words)[0] == 2


def test_one_step_is_on_disk_at_a_time(check, script, tmp_path):
    words = script("""
import json
trace = Path(json.loads(os.environ["TWINSTEP_RECORD"])["trace"])
for _ in range(5):
    train(1)
    print(len(list(trace.glob("*.safetensors"))), "on disk")
""")
    code, result, done = check("--steps", 5, *words)
    assert (code, len(result["steps"])) == (0, 5), describe(result)
    assert re.findall(r"(\d+) on disk", done.stderr) == ["1"] * 4


@pytest.mark.parametrize("wrapped", [True, False])
def test_ranks_under_torchrun(check, script, wrapped):
    script(f"""
torch.distributed.init_process_group("gloo")
for each in model.parameters():
    torch.distributed.broadcast(each.data, 0)
torch.manual_seed(torch.distributed.get_rank())
train(9, torch.nn.parallel.DistributedDataParallel(model) if {wrapped} else model)
""")
    code, result, _ = check("--", *TORCHRUN, "train.py")
    assert code == (0 if wrapped else 1), describe(result)


def test_an_incomplete_trace_stays_so_and_its_page_says_why(check, script, tmp_path):
    words = script("optimizer = torch.optim.RMSprop(model.parameters())\ntrain(2)")
    code, result, _ = check(
        "--out", "kept", "--report", "page.html", "--junit", "junit.xml", *words
    )
    assert (code, result["verdict"], result["resolution"]["update"]) == (5, "incomplete", None)
    assert "only 2 of 3 steps could be recorded" in result["notices"]
    assert "any error in the update" in (tmp_path / "page.html").read_text().partition("</h1>")[0]
    assert 'errors="1"' in (tmp_path / "junit.xml").read_text()
    assert check("kept")[0] == 5
    assert check("--require", "gradient", "kept")[0] == 0


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("train(1)\nsys.exit(7)", "failed with exit code 7"),
        ("model(torch.ones(4)).sum().backward()", "no torch.optim.Optimizer took a step"),
        (
            "import twinstep.step\ndel twinstep.step.Step.after_backward\ntrain(3)",
            "the recorder failed on this loop",
        ),
    ],
)
def test_a_command_that_does_not_train(check, script, code, words):
    found, result, done = check(*script(code))
    assert (found, result["verdict"]) == (4, "error")
    assert words in result["reason"]
    assert "Traceback" not in done.stderr


def test_advice_fits_the_cause(check):
    assert "PYTHONPATH" in check("--", sys.executable, "-I", "-c", "pass")[1]["reason"]
    assert check("--", sys.executable, "-c", "pass")[1]["reason"].endswith("never imported PyTorch")
    assert "exit code 127" in check("--", "no-such-program")[1]["reason"]
    assert check("--loss", "absent.py:f", "--", "true")[0] == 2


def test_the_script_needs_pytorch_alone(check, script):
    code, result, _ = check(
        *script("sys.modules.update(safetensors=None, transformers=None)\ntrain(3)")
    )
    assert code == 0, describe(result)


def test_the_examples(check):
    examples = HERE.parent / "examples"
    assert check("--", sys.executable, examples / "train.py")[0] == 0
    assert check("--", sys.executable, examples / "train.py", "--broken")[0] == 1
    shown = subprocess.check_output([sys.executable, examples / "trainer_bugs.py"], text=True)
    assert re.findall(r"gradient (\S+) times", shown) == ["1.000", "4.000", "4.000"]
