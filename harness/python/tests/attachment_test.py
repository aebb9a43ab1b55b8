"""A command that the recorder cannot follow, or that stalls, is ended with the reason."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from commands import HERE
from unattended import describe

PYTHON = shlex.quote(sys.executable)


@pytest.mark.parametrize("start", [f"PYTHONPATH=. {PYTHON}", f"{PYTHON} -E"])
def test_a_python_without_the_recorder_is_noticed_while_it_runs(check, script, start):
    script("train(10**9)")
    code, result, _ = check("--", "sh", "-c", f"{PYTHON} -c pass; {start} train.py")
    assert code == 4
    assert "train.py` has imported PyTorch without the recorder" in result["reason"]


@pytest.mark.long
def test_a_python_that_is_slow_to_end_is_not_taken_for_one_without_the_recorder(
    check, script, tmp_path
):
    script("train(3)")
    sleep_at_exit = "c = ctypes.CDLL(None); c.__cxa_atexit(c.sleep, 3, None)"
    (tmp_path / "prepare.py").write_text(f"import ctypes, torch; {sleep_at_exit}")
    code, result, _ = check("--", "sh", "-c", f"{PYTHON} prepare.py; {PYTHON} train.py")
    assert code == 0, describe(result)


@pytest.mark.parametrize(
    "command", [f"{PYTHON} -c 'while True: pass'", f"while true; do {PYTHON} -c pass; done"]
)
def test_the_timeout_holds_before_any_model_is_called(check, command):
    code, result, _ = check("--timeout", 1, "--", "sh", "-c", command)
    assert code == 4
    assert "hangs" in result["reason"]


@pytest.mark.long
@pytest.mark.timed
def test_the_timeout_counts_the_scripts_code_in_a_replay_but_not_ours(check, script):
    slow_recorder = """
import time
from twinstep.recording.step_writer import StepWriter
write = StepWriter.write
StepWriter.write = eval("lambda *given: time.sleep(20) or write(*given)")
train(1)
"""
    code, result, _ = check("--timeout", 15, "--steps", 1, *script(slow_recorder))
    assert code == 0, describe(result)
    hangs_in_fp64 = """
class Model(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        while y.dtype == torch.float64:
            pass
        return y
model = Model(4, 5)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
train(3, model)
"""
    code, result, _ = check("--timeout", 15, *script(hangs_in_fp64))
    assert code == 4
    assert "called again by the recorder" in result["reason"]


def test_a_recorder_that_cannot_report_ends_the_script(tmp_path):
    code = f"ulimit -f 0; {PYTHON} -c 'print(6 * 7)'"
    words = [os.environ["TWINSTEP_PROGRAM"], "check", "--", "sh", "-c", code]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 4
    assert "the recorder cannot report" in done.stderr
    assert "\n42\n" not in done.stderr


def test_trackers_start_no_run(check, tmp_path, monkeypatch):
    """The stand-ins have the signatures of the real packages."""
    (tmp_path / "wandb.py").write_text("def init(project=None, *, mode=None): print('is', mode)")
    (tmp_path / "neptune.py").write_text("""
class Run:
    def __init__(self, project=None, mode=None): print("is", mode)
init_run = Run
""")
    monkeypatch.setenv("WANDB_MODE", "online")
    code = """import os, neptune, wandb
print("is", os.environ["WANDB_MODE"])
wandb.init("a", mode="online"); neptune.init_run("a", "async")"""
    said = check("--", sys.executable, "-c", code)[2].stderr
    assert "is disabled\nis disabled\nis debug\n" in said
    said = check("--keep-files", "--", sys.executable, "-c", code)[2].stderr
    assert "is online\nis online\nis async\n" in said


@pytest.mark.long
def test_an_older_pytorch_is_refused_in_a_sentence(check, tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.4.1+cu121'")
    code, result, _ = check("--", sys.executable, "-c", "import time, torch; time.sleep(600)")
    assert code == 4
    assert "needs PyTorch 2.5 or later, and this is 2.4.1+cu121" in result["reason"]


@pytest.mark.downloads
@pytest.mark.parametrize(("words", "verdict"), [((), "pass"), (("--broken",), "fail")])
def test_the_oldest_pytorch_and_python(check, words, verdict):
    environment = [HERE.parents[2] / "ci" / "environment", "old-pytorch"]
    python = Path(subprocess.check_output(environment, text=True).strip(), "bin", "python")
    _, result, _ = check("--", python, HERE.parent / "examples" / "train.py", *words)
    assert result["verdict"] == verdict, describe(result)
