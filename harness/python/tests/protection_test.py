"""A checked script leaves the user's files as they were, and sees its own changes meanwhile."""

import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import file_operations
import pytest
from commands import HERE, LOOP, is_running
from restricted import NOBODY
from unattended import describe

PROGRAM = os.environ["TWINSTEP_PROGRAM"]
PYTHON = shlex.quote(sys.executable)


def restricted(*names):
    return [sys.executable, HERE / "restricted.py", *names, "--"] if names else []


def snapshot(folder):
    """All that could tell that a file or a folder below this one was touched."""
    found = {}
    for path in folder.rglob("*"):
        status = path.lstat()
        data = path.read_bytes() if path.is_file() else None
        found[path] = (status.st_ino, status.st_mode, status.st_mtime_ns, status.st_ctime_ns, data)
    return found


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work" / "out").mkdir(parents=True)
    (tmp_path / "work" / "out" / "last.pt").write_text("a real checkpoint")
    return tmp_path / "work"


def shell(check, work, code):
    """What a shell's commands print in `work`, under `check`."""
    _, _, done = check("--", "sh", "-ec", f"cd {work}\necho '<'\n{code}\necho '>'")
    return done.stderr.partition("\n<\n")[2]


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(each, marks=pytest.mark.long) for each in range(4, 60))]
)
def test_random_operations_turn_out_as_on_real_files(tmp_path, seed):
    real, protected = tmp_path / "real", tmp_path / "protected"
    for folder in (real, protected):
        folder.mkdir()
        file_operations.populate(folder, random.Random(seed))
    before = snapshot(tmp_path / "protected")
    command = [sys.executable, file_operations.__file__, str(seed), "400"]
    expected = subprocess.check_output(command, cwd=real, text=True).splitlines()
    # Without Landlock, which would hide a call that the tracer lets through.
    checked = [*restricted(*["landlock"] * (seed % 2)), PROGRAM, "check", "--", *command]
    lines = subprocess.run(checked, cwd=protected, capture_output=True, text=True).stderr
    assert [each for each in lines.splitlines() if each.startswith("did ")] == expected
    assert snapshot(protected) == before
    assert file_operations.contents(real) != file_operations.contents(protected)


def test_other_programs_work_on_their_own_changes(check, work):
    for branch in "az":
        folder = work / "deep" / branch
        for name in "bcdefgh":
            (folder := folder / name).mkdir(parents=True)
            for file in "01yz":
                (folder / file).touch()
    before = snapshot(work)
    said = shell(
        check,
        work,
        """rm -r deep; tar cf all.tar out; mv out old; tar xf all.tar; diff -r old out
        sed -i s/real/false/ old/last.pt; cat old/last.pt; echo; ls
        mkdir -p new/bin; cd new; cp /bin/pwd bin; bin/pwd; echo words >/dev/stderr""",
    )
    assert said.startswith(f"a false checkpoint\nall.tar\nold\nout\n{work}/new\nwords\n>"), said
    assert snapshot(work) == before


def test_descriptors_maps_links_and_sockets(check, work):
    (work / "out" / "link").symlink_to(work / "out" / "last.pt")
    (work / "uses.py").write_text("""
import mmap, os, socket
file = os.open("out/last.pt", os.O_RDONLY)
os.fchmod(file, 0); os.utime(file, (0, 0))
with open(f"/proc/self/fd/{file}", "r+b") as again:
    mmap.mmap(again.fileno(), 0)[:1] = b"A"
os.link("out/last.pt", "hard")
print("!", file=open("hard", "a"), end="", flush=True)
print("?", file=open("out/link", "a"), end="", flush=True)
print(open("out/last.pt").read())
server, client, name = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX), "s" * 70
server.bind(f"out/{name}"); server.listen(); client.connect(f"out/{name}")
""")
    before = snapshot(work)
    assert shell(check, work, f"{PYTHON} uses.py").startswith("A real checkpoint!?\n>")
    assert snapshot(work) == before


def test_it_keeps_its_tmpdir_and_shared_memory_is_protected(tmp_path):
    (tmp_path / "staged.txt").write_text("data\n")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        code = f"cd $TMPDIR; cat *; rm staged.txt; touch {shared}/sem.left; ls {shared}"
        done = subprocess.run(
            [PROGRAM, "check", "--", "sh", "-ec", code],
            env=os.environ | {"TMPDIR": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        assert "\ndata\nsem.left\n" in done.stderr
        assert not list(Path(shared).iterdir())
    assert [each.name for each in tmp_path.iterdir()] == ["staged.txt"]


def test_only_caches_keep_what_is_written(check, work, tmp_path, monkeypatch):
    home = tmp_path / "home"
    (home / ".triton/cache").mkdir(parents=True)
    for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "TORCH_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # which holds the user's files
    files = ".cache/huggingface/hub/model .triton/cache/kernel .cache/trainer/checkpoint"
    code = f"rm -r out; cd; mkdir -p .cache/huggingface/hub .cache/trainer; touch {files}"
    assert shell(check, work, code).startswith(">")
    kept = {str(each.relative_to(home)) for each in home.rglob("*") if each.is_file()}
    assert kept == set(files.split()[:2])
    assert [each.name for each in (home / ".cache").iterdir()] == ["huggingface"]
    assert (work / "out").exists()


@pytest.mark.parametrize("calls", [["ptrace"], ["seccomp", "prctl"]])
def test_without_protection_nothing_starts_unless_files_are_to_be_kept(tmp_path, calls):
    def run(*flags):
        words = [*restricted(*calls), PROGRAM, "check", *flags, "--", "touch", "started"]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    refused = run()
    assert (refused.returncode, (tmp_path / "started").exists()) == (4, False)
    assert "--keep-files" in refused.stderr
    run("--keep-files")
    assert (tmp_path / "started").exists()


def test_a_script_that_a_daemon_starts_is_refused(tmp_path):
    """This process stands for the daemon: it gets the command's environment, and is not traced."""
    with subprocess.Popen(
        [PROGRAM, "check", "--", "sh", "-c", "env -0 | tr '\\0\\n' '\\n '; echo; exec sleep 300"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as program:
        lines = list(iter(program.stderr.readline, "\n"))[1:]
        environment = dict(each[:-1].split("=", 1) for each in lines)
        subprocess.run([sys.executable, "-c", "open('saved', 'w')"], env=environment, cwd=tmp_path)
        assert "--keep-files" in program.stdout.read()
    assert not (tmp_path / "saved").exists()


SAVING = """
import safetensors.torch, subprocess, threading
torch.manual_seed(0)
model.reset_parameters()
done = 0
if Path("out/state.pt").exists():
    state = torch.load("out/state.pt")
    model.load_state_dict(state["model"]); optimizer.load_state_dict(state["optimizer"])
    done = state["step"]
print("from step", done)
log = open("out/log.csv", "w")
for step in range(done + 1, 100):
    torch.manual_seed(step)
    train(1)
    print(step, file=log, flush=True)
    if step == 2:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, "out/state.pt")
    safetensors.torch.save_file(model.state_dict(), "out/model.safetensors")
    subprocess.run(["sh", "-c", f"mv out/last.pt out/old-{step}.pt; date >out/last.pt"], check=True)
    threading.Thread(target=torch.save, args=(model.state_dict(), "out/background.pt")).start()
"""


@pytest.mark.parametrize(
    ("flags", "starts"),
    [
        (["--skip", 3], "0"),
        pytest.param(["--base", "{}"], "0000", marks=pytest.mark.long),
        (["--resume", "{}", "--steps", 4], "02"),
    ],
)
def test_each_run_starts_from_the_users_files(check, work, flags, starts):
    (work / "train.py").write_text(LOOP + SAVING)
    for name in ("log.csv", "model.safetensors", "background.pt"):
        (work / "out" / name).write_text("real")
    before = snapshot(work)
    command = f"cd {work} && {PYTHON} train.py"
    flags = [str(each).format(command) for each in flags]
    code, result, done = check(*flags, "--", "sh", "-c", command)
    assert code == 0, describe(result)
    assert re.findall(r"from step (\d+)", done.stderr) == list(starts)
    assert snapshot(work) == before


@pytest.mark.long
def test_a_gate_leaves_the_files_too(program, work):
    (work / "train.py").write_text(LOOP + SAVING)
    before = snapshot(work)
    command = f"cd {work} && {PYTHON} train.py"
    words = ["--judge", "--budget", 30, "--base-command", command, "--head-command", command]
    assert "scripts" in program("gate", *words)[1]["gate"]
    assert snapshot(work) == before


@pytest.mark.long
def test_a_stock_trainer_rotates_only_its_own_view(check, work):
    (work / "train.py").write_text("""
import sys, torch, transformers
transformers.set_seed(0)
sizes = dict(vocab_size=32, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
rows = [{"input_ids": ids, "labels": ids.masked_fill(torch.arange(9) < 2, -100)}
        for ids in torch.randint(32, (80, 9))]
arguments = transformers.TrainingArguments(
    "out", max_steps=10, save_steps=int(sys.argv[1]), save_total_limit=2, report_to=[])
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train(*sys.argv[2:])
trainer.save_model()
""")
    subprocess.run([sys.executable, "train.py", "5"], cwd=work, check=True)
    before = snapshot(work)
    command = f"cd {work} && {PYTHON} train.py 3"
    for flags in (["--skip", 6], ["--resume", f"{command} out/checkpoint-3"]):
        code, result, _ = check(*flags, "--", "sh", "-c", command)
        assert code == 0, describe(result)
        assert snapshot(work) == before


@pytest.mark.long
def test_spawned_workers_leave_no_semaphore(check, tmp_path):
    (tmp_path / "train.py").write_text("""
import os, torch
if __name__ == "__main__":
    model = torch.nn.Linear(4, 5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    earlier = set(os.listdir("/dev/shm"))
    for x in torch.utils.data.DataLoader(
        torch.randn(64, 4), 8, num_workers=1, multiprocessing_context="spawn"
    ):
        print(*set(os.listdir("/dev/shm")) - earlier)
        torch.nn.functional.cross_entropy(model(x), torch.randint(5, (8,))).backward()
        optimizer.step()
        optimizer.zero_grad()
""")
    code, result, done = check("--", sys.executable, "train.py")
    assert code == 0, describe(result)
    semaphores = re.findall(r"sem\.mp-\w+", done.stderr)
    assert semaphores and not any(Path("/dev/shm", each).exists() for each in semaphores)


ROTATING = """
import itertools, os, shutil, sys
os.setsid()
for step in itertools.count(3):
    os.mkdir(f"out/step-{step}")
    {save}
    os.replace("out/partial", "out/last.pt")
    shutil.copy("out/last.pt", f"out/step-{step}/model.pt")
    shutil.rmtree(f"out/step-{step - 2}")
    print(step, file=open("out/log.csv", "a"))
    if step == 3:
        sys.stderr.write(f"saving, as process {os.getpid()}\\n")
"""
WITHOUT_TORCH = ROTATING.replace("{save}", 'open("out/partial", "wb").write(os.urandom(9999))')
WITH_TORCH = LOOP + ROTATING.replace("{save}", 'torch.save(model, "out/partial"); train(1)')


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def open_folder():
    """Unlike pytest's own, another user can reach it."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.parametrize("user", [(), ("unprivileged",)], ids=["as-is", "unprivileged"])
@pytest.mark.parametrize(
    ("code", "checks"),
    [
        pytest.param(WITHOUT_TORCH, 3, id="quick"),
        pytest.param(WITH_TORCH, 50, id="fifty", marks=pytest.mark.long),
    ],
)
def test_a_check_that_is_killed_loses_and_leaves_nothing(open_folder, code, checks, user):
    work, scratch = open_folder / "work", open_folder / "tmp"
    for name in ("out/step-1/model.pt", "out/step-2/model.pt", "out/last.pt", "out/log.csv"):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(f"the real {name}")
    (work / "train.py").write_text(code)
    scratch.mkdir()
    if user and os.geteuid() == 0:
        for path in (open_folder, *open_folder.rglob("*")):
            shutil.chown(path, NOBODY)
    before, draw = snapshot(work), random.Random(checks)
    # A shell starts its background jobs, which may be these tests, with SIGINT ignored.
    words = [*restricted(*user), "env", "--default-signal=INT"]
    words += [f"TMPDIR={scratch}", f"HOME={scratch}"]
    words += [PROGRAM, "check", "--steps", "9999", "--", sys.executable, "train.py"]
    for number in range(checks):
        ending = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)[number % 3]
        with subprocess.Popen(
            words, cwd=work, stderr=subprocess.PIPE, text=True, start_new_session=True
        ) as program:
            # One in five is ended while it starts.
            awaited = "starting" if number % 5 == 4 else "saving"
            line = next(each for each in program.stderr if awaited in each)
            time.sleep(draw.uniform(0, 0.6))
            draw.choice([os.kill, os.killpg])(program.pid, ending)
            assert program.wait() == -ending
            wait_until(lambda: not list(scratch.iterdir()))
        assert awaited == "starting" or not is_running(line.split()[-1])
        assert snapshot(work) == before


def test_the_next_check_removes_what_a_power_cut_left(check, scratch, tmp_path):
    words = [PROGRAM, "check", "--", "sh", "-c", "echo >$TMPDIR/file; echo; exec sleep 300"]
    live = tmp_path / "live"
    live.mkdir()
    environment = os.environ | {"TMPDIR": str(live)}
    with subprocess.Popen(words, env=environment, stderr=subprocess.PIPE, text=True) as program:
        list(iter(program.stderr.readline, "\n"))
        shutil.copytree(live, scratch, dirs_exist_ok=True)
        (live / "twinstep-result").mkdir()
        (live / "twinstep-result.lock").write_text("the user's own, by chance of such a name" * 9)
        kept = set(live.iterdir())
        subprocess.run([PROGRAM, "check", "--", "true"], env=environment, capture_output=True)
        assert set(live.iterdir()) == kept
        program.kill()
    assert list(scratch.iterdir())
    check("--", "true")  # which asserts that its TMPDIR ends empty
