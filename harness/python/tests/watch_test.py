"""`watch`: its incidents, and that it never harms the run."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch
import transformers
from commands import HERE, LOOP, TORCHRUN, TRAINERS
from subjects import VOCABULARY, make_model
from watched_runs import PLANTS, Run, train, watch_function, watch_run, why_wrong

import twinstep

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
needs_trainers = pytest.mark.skipif(not TRAINERS.exists(), reason="needs the shared trainers")


@pytest.fixture
def start(tmp_path, scratch, script_environment):
    """Gives the process. A text is appended to a small loop's code."""

    def start(command, *flags, prefix=()):
        if isinstance(command, str):
            (tmp_path / "train.py").write_text(LOOP + command)
            command = [sys.executable, "train.py"]
        words = [
            os.environ["TWINSTEP_PROGRAM"],
            "watch",
            "--out",
            "watched",
            *flags,
            "--",
            *command,
        ]
        return subprocess.Popen(
            [*prefix, *map(str, words)],
            env=script_environment | ENVIRONMENT | {"TMPDIR": str(scratch)},
            cwd=tmp_path,
            text=True,
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )

    return start


def result_in(folder):
    return json.loads((folder / "watched" / "result.json").read_text())


@pytest.fixture
def watch(start, tmp_path):
    """Gives the exit code, the result and the command's output."""

    def watch(*arguments, **keywords):
        process = start(*arguments, **keywords)
        output, errors = process.communicate()
        print(errors)
        return process.returncode, result_in(tmp_path), output

    return watch


def judges_of(process):
    return [e for e in psutil.Process(process.pid).children(True) if "--serve-watch" in e.cmdline()]


@pytest.mark.mostly_long
@pytest.mark.parametrize("plant", PLANTS)
def test_an_incident_is_placed_and_given_its_cause(plant):
    run = Run(steps=400, task="regression", clips=True, plant=plant, at=333)
    result = watch_run(run)
    assert not why_wrong(run, result), result["incidents"]
    rightly = result["incidents"][0]["computed_rightly"]
    if plant in ("flipped-bit", "wrong-kernel", "no-zero-grad"):
        assert rightly is False
    elif plant in ("rate", "second-moment", "wrong-targets", "outlier"):
        assert rightly is True


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    "run",
    [
        Run(schedule="restarts"),
        Run(schedule="stairs", optimizer="SGD", batch=2),
        Run(schedule="cyclic", task="policy", precision="fp16"),
    ],
)
def test_noise_a_warm_up_and_a_restart_are_no_incidents(run):
    result = watch_run(replace(run, steps=500))
    assert (result["incidents"], result["verdict"]) == ([], "pass")


def test_steps_are_judged_as_often_as_asked():
    result = watch_function(partial(train, Run(steps=9)), every=4)
    assert result["watch"]["judged"] == [{"step": each, "verdict": "pass"} for each in (1, 5, 9)]


@pytest.mark.long
@needs_trainers
@pytest.mark.parametrize(
    ("why", "cause", "words"),
    [
        ("none", None, []),
        ("rate", "rate-jump", ["the rate", "computed rightly"]),
        ("record", "not-finite", ["module 1", "example 2"]),
        ("moments", "state-changed", ["state changed between updates"]),
    ],
)
def test_a_run_that_diverges_late(watch, why, cause, words):
    code, result, _ = watch([sys.executable, TRAINERS / "diverges_late.py", why])
    found = [(each["step"], each["cause"]) for each in result["incidents"]]
    assert (code, found) == ((1, [(4000, cause)]) if cause else (0, []))
    assert all(each in result["incidents"][0]["message"] for each in words)


@pytest.mark.long
@needs_trainers
@pytest.mark.parametrize("flags", [[], ["--broken"]])
def test_a_schedule_that_runs_once_per_rank(watch, flags):
    code, result, _ = watch([*TORCHRUN, TRAINERS / "schedule_runs_once_per_rank.py", *flags])
    assert code == len(flags) == len(result["incidents"])
    assert all("reaches zero and climbs again" in each["message"] for each in result["incidents"])


@pytest.mark.long
@pytest.mark.parametrize("way", ["plain", "compiled", "fsdp2", "trainer"])
def test_a_watched_run_ends_on_the_same_bits(way, watch, tmp_path, script_environment):
    command = [*(TORCHRUN if way == "fsdp2" else [sys.executable]), HERE / "watched_script.py", way]
    environment = script_environment | ENVIRONMENT
    alone = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)
    code, result, output = watch(command, "--every", 3, "--accept", "labels-counted-before-shift")
    assert code == 0
    assert output.partition("hash")[2] == alone.partition("hash")[2] != ""
    assert len(result["scenarios"][0]["watch"]["judged"]) == 4


JUMP = "train(60); optimizer.param_groups[0]['lr'] = 99; train(60); print('ended')"


def test_the_commands_files_output_and_exit_code_are_its_own(watch, tmp_path):
    code, result, output = watch(JUMP + "; Path('saved').touch(); sys.exit(7)")
    assert (code, output, result["incidents"][0]["step"]) == (7, "ended\n", 61)
    assert (tmp_path / "saved").exists()
    lines = (tmp_path / "watched" / "watched-steps.csv").read_text().splitlines()
    assert (len(lines), lines[61].split(",")[3]) == (121, "99")


@pytest.mark.long
def test_stop_ends_the_run_and_a_later_run_keeps_the_earlier_result(watch, tmp_path):
    assert watch(JUMP, "--stop")[::2] == (1, "")
    assert watch("train(3)")[1]["incidents"] == []
    assert json.loads((tmp_path / "watched" / "earlier-1.result.json").read_text())["incidents"]


def test_another_programs_result_is_not_overwritten(watch, tmp_path):
    (tmp_path / "watched").mkdir()
    (tmp_path / "watched" / "result.json").write_text('{"mine": 1}')
    assert watch("train(3)") == (2, {"mine": 1}, "")


@pytest.mark.long
def test_the_first_step_after_a_resume_is_judged_under_its_own_number(watch):
    code = """
optimizer = torch.optim.Adam(model.parameters())
for each in model.parameters():
    moments = {key: torch.rand_like(each) for key in ("exp_avg", "exp_avg_sq")}
    optimizer.state[each] = moments | {"step": torch.tensor(70.0)}
train(3)"""
    assert watch(code)[1]["scenarios"][0]["watch"]["judged"] == [{"step": 71, "verdict": "pass"}]


PAUSE = "train(30); print(flush=True); input(); train(30); print('ended')"


@pytest.mark.mostly_long
@pytest.mark.parametrize("victim", ["judge", "program", "folder"])
def test_the_training_outlives_the_watching(victim, start, tmp_path):
    process = start(PAUSE)
    process.stdout.readline()
    if victim == "folder":  # as good as a full disk
        (tmp_path / "watched").rename(tmp_path / "gone")
        time.sleep(3)
    else:
        os.kill(judges_of(process)[0].pid if victim == "judge" else process.pid, signal.SIGKILL)
    output, errors = process.communicate("\n")
    assert output == "ended\n"
    if victim != "program":
        assert process.returncode == 0
        assert "the training goes on" in errors


@pytest.mark.long
def test_a_full_disk_ends_only_the_watching(watch):
    code, _, output = watch("train(900); print('ended')", prefix=["prlimit", "--fsize=20000"])
    assert (code, output) == (0, "ended\n")


def test_an_error_of_ours_ends_only_the_watching():
    result = watch_function(_train_with_a_broken_monitor)
    assert result["has_ended_well"]
    assert any("the watching ended" in each for each in result["notices"])


def _train_with_a_broken_monitor():
    twinstep.watching.readings.Track.after_update = None
    train(Run(steps=5))


@pytest.mark.long
def test_the_result_survives_sigkill(start, tmp_path, scratch):
    process = start(JUMP + "; sys.stdout.flush(); input()")
    process.stdout.readline()
    (judge,) = judges_of(process)
    judge.kill()
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert result_in(tmp_path)["incidents"][0]["step"] == 61


@pytest.mark.long
def test_files_and_memory_are_bounded(start, tmp_path):
    process = start("for steps in (45_000, 55_000): train(steps); print(flush=True); input()")
    sizes = []
    for _ in range(2):
        process.stdout.readline()
        processes = psutil.Process(process.pid).children(True)
        sizes.append(sum(each.memory_info().rss for each in processes))
        print(file=process.stdin, flush=True)
    process.communicate()
    assert result_in(tmp_path)["scenarios"][0]["watch"]["steps"] == 100_000
    assert sum(each.stat().st_size for each in (tmp_path / "watched").iterdir()) < 3e6
    assert sizes[1] - sizes[0] < 8e6


@pytest.mark.long
def test_the_trainers_callback_can_watch(tmp_path):
    ids = torch.randint(VOCABULARY, (64, 9))
    rows = [{"input_ids": e, "labels": e.masked_fill(torch.arange(9) < 2, -100)} for e in ids]
    arguments = transformers.TrainingArguments(tmp_path, max_steps=8, save_strategy="no")
    callback = twinstep.RecorderCallback(tmp_path / "watched", watch=True, every=5)
    transformers.Trainer(make_model(), arguments, train_dataset=rows, callbacks=[callback]).train()
    watched = result_in(tmp_path)["scenarios"][0]["watch"]
    assert watched["steps"] == 8
    assert watched["judged"] == [{"step": each, "verdict": "pass"} for each in (1, 6)]


def test_the_recorder_can_watch_and_leaves_no_hook(tmp_path):
    model, before = torch.nn.Linear(4, 1), (torch.nn.Module.__call__, torch.autograd.backward)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with twinstep.Recorder(model, optimizer, tmp_path / "watched", watch=True):
        for step in range(1, 9):
            model(torch.randn(3, 4) / (step != 7)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (torch.nn.Module.__call__, torch.autograd.backward) == before
    assert [(e["step"], e["cause"]) for e in result_in(tmp_path)["incidents"]] == [
        (7, "not-finite")
    ]
