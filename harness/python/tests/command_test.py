"""`twinstep check -- COMMAND`, on real processes."""

import re
import subprocess
import sys

import pytest
from commands import HERE, TORCHRUN, is_running
from forked import check_script
from unattended import describe

import twinstep


def test_what_a_trainer_logs_is_judged():
    result = check_script(HERE / "stock_trainers.py", "plain", "gradient_accumulation_steps=2")
    assert result["verdict"] == "pass", describe(result)
    assert not {"loss", "grad_norm"} & set(result["not_checked"])


@pytest.mark.long
def test_late_steps_keep_their_numbers(check, script):
    code, result, _ = check("--skip", 316, *script("train(400)"))
    assert code == 0, describe(result)
    assert [each["step"] for each in result["steps"]] == [317, 318, 319]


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
            each in first for each in ("gradient and update", "taken as written", "% of error")
        )
    assert twinstep.check(tmp_path / "kept")["resolution"] == result["resolution"]
    assert check("--out", "kept", *words)[0] == 2


@pytest.mark.long
def test_a_step_leaves_the_disk_before_the_script_goes_on(check, script, tmp_path):
    words = script("""
import json
trace = Path(json.loads(os.environ["TWINSTEP_RECORD"])["trace"])
for _ in range(5):
    train(1)
    print(len(list(trace.glob("*.safetensors"))), "on disk")
""")
    code, result, done = check("--steps", 5, *words)
    assert (code, len(result["steps"])) == (0, 5), describe(result)
    assert re.findall(r"(\d+) on disk", done.stderr) == ["0"] * 4


@pytest.mark.mostly_long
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


@pytest.mark.long
def test_an_incomplete_trace_stays_so_and_its_page_says_why(check, script, tmp_path):
    words = script("optimizer = torch.optim.SGD(model.parameters(), lr=0)\ntrain(2)")
    code, result, _ = check(
        "--out", "kept", "--report", "page.html", "--junit", "junit.xml", *words
    )
    assert (code, result["verdict"], result["resolution"]["update"]) == (5, "incomplete", None)
    assert "only 2 of 3 steps could be recorded" in result["notices"]
    assert "any error in the update" in (tmp_path / "page.html").read_text().partition("</h1>")[0]
    assert 'errors="1"' in (tmp_path / "junit.xml").read_text()
    assert check("kept")[0] == 5
    assert check("--require", "gradient", "kept")[0] == 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("train(1)\nsys.exit(7)", "failed with exit code 7"),
        ("model(torch.ones(4)).sum().backward()", "no torch.optim.Optimizer took a step"),
        (
            "import twinstep.capture.step\ndel twinstep.capture.step.Step.after_backward\ntrain(3)",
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


@pytest.mark.long
def test_the_script_needs_pytorch_alone(check, script):
    code, result, _ = check(
        *script("sys.modules.update(safetensors=None, transformers=None)\ntrain(3)")
    )
    assert code == 0, describe(result)


@pytest.mark.long
def test_the_examples(check):
    examples = HERE.parent / "examples"
    assert check("--", sys.executable, examples / "train.py")[0] == 0
    assert check("--", sys.executable, examples / "train.py", "--broken")[0] == 1
    shown = subprocess.check_output([sys.executable, examples / "trainer_bugs.py"], text=True)
    assert re.findall(r"gradient (\S+) times", shown) == ["1.000", "4.000", "4.000"]


LARGE = """
import transformers
config = transformers.LlamaConfig(vocab_size=1 << 17, hidden_size=64, intermediate_size=96,
    num_hidden_layers=1, num_attention_heads=2, attention_dropout=float(sys.argv[1]))
model = transformers.LlamaForCausalLM(config)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for ids in torch.randint(1 << 17, (9, 2, 12)):
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.long
def test_a_large_model_is_sampled_and_its_trace_keeps_the_verdict(check, script, tmp_path):
    code, result, done = check("--steps", 1, "--out", "kept", *script(LARGE), 0)
    assert code == 0, describe(result)
    assert "other modules at 16" in done.stdout.splitlines()[0]
    assert sum(each.stat().st_size for each in (tmp_path / "kept").iterdir()) < 1 << 20
    kept = twinstep.check(tmp_path / "kept")
    assert all(kept[key] == result[key] for key in ("verdict", "resolution", "sampled"))


@pytest.mark.long
@pytest.mark.parametrize(("effort", "dropout"), [("full", 0), ("quick", 0.1)])
def test_a_large_model_is_checked_whole_on_demand_or_if_it_must_be(check, script, effort, dropout):
    code, result, done = check("--steps", 1, "--effort", effort, *script(LARGE), dropout)
    assert code == 0, describe(result)
    assert "sampled" not in result
    assert ("cannot be sampled, since the model draws" in done.stderr) == (effort == "quick")


@pytest.mark.long
@pytest.mark.parametrize(("factor", "code"), [(1, 0), (1.01, 1)])
def test_a_large_model_is_sampled_under_ddp(check, script, factor, code):
    wrapping = f"""
torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
if torch.distributed.get_rank():
    model.lm_head.weight.register_hook(lambda gradient: {factor} * gradient)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer ="""
    words = script(LARGE.replace("\noptimizer =", wrapping))
    found, result, _ = check("--steps", 1, "--", *TORCHRUN, words[-1], 0)
    assert (found, "sampled" in result) == (code, True), describe(result)
