"""`check --resume`: a stopped and resumed script against the unbroken one."""

import random
from functools import partial

import pytest
import torch
from forked import check_resume
from torch import nn
from torch.optim.swa_utils import AveragedModel
from unattended import describe


def train(file, resumes, forgets="", optimizer_name="AdamW", saves_after=(3,)):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 8), nn.Dropout(0.1), nn.Linear(8, 11))
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step, 2) * 0.9**step)
    data, first = torch.Generator().manual_seed(1), 0
    average = AveragedModel(model)
    noise = random.Random(2)  # that only what is logged depends on
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "average": average}
    if resumes and file.exists():
        saved = torch.load(file)
        for name in parts.keys() - {forgets}:
            parts[name].load_state_dict(saved[name])
        if forgets == "optimizer":  # its state, and not its rate
            optimizer.param_groups[0]["lr"] = schedule.get_last_lr()[0]
        if forgets == "precision":
            model.bfloat16().float()
        if forgets != "data":
            data.set_state(saved["data"])
        if forgets != "generator":
            torch.set_rng_state(saved["generator"])
        if forgets != "noise":
            noise.setstate(saved["noise"])
        first = saved["step"]
    for step in range(first, 8):
        ids = torch.randint(11, (4, 6), generator=data)
        ramp = 1 + (step - first if forgets == "ramp" else step)
        (ramp * nn.functional.cross_entropy(model(ids).mT, ids.roll(1, 1))).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        average.update_parameters(model)
        noise.random()
        if step + 1 in saves_after:
            states = {name: each.state_dict() for name, each in parts.items()}
            states |= {"data": data.get_state(), "generator": torch.get_rng_state()}
            torch.save(states | {"step": step + 1, "noise": noise.getstate()}, file)


def check(tmp_path, given=None, **how):
    file = tmp_path / "checkpoint.pt"
    return check_resume(
        partial(train, file, False, **how), partial(train, file, True, **how), **given or {}
    )


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("saves_after", "given", "steps"),
    [((3,), {}, 5), ((1,), {}, 7), (range(9), {}, 1), ((5,), {"skip": 4, "steps": 3}, 2)],
)
def test_a_whole_checkpoint_passes_wherever_it_was_saved(saves_after, given, steps, tmp_path):
    result = check(tmp_path, given, saves_after=saves_after)
    assert result["verdict"] == "pass", describe(result)
    assert len(result["steps"]) == steps


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("forgets", "optimizer", "stage", "hint"),
    [
        ("model", "AdamW", "start", ""),
        ("precision", "AdamW", "start", "no step of the unbroken run had these weights"),
        ("optimizer", "AdamW", "start", "the optimizer's state is zero"),
        ("optimizer", "RMSprop", "update", "the optimizer depends on something"),
        ("schedule", "AdamW", "counters", "the rate is"),
        ("data", "AdamW", "data", "the resumed run saw 4 documents that the unbroken run did not"),
        ("generator", "AdamW", "gradient", "the generator's state was not restored"),
        ("ramp", "AdamW", "gradient", "the loss depends on something that was not restored"),
        ("average", "AdamW", "state", "the script keeps it from step to step"),
        ("noise", "AdamW", "state", "the script keeps it from step to step"),
    ],
)
def test_what_a_checkpoint_forgets_is_named(forgets, optimizer, stage, hint, tmp_path):
    result = check(tmp_path, forgets=forgets, optimizer_name=optimizer)
    assert result["verdict"] == "fail", describe(result)
    assert result["first_divergence"]["stage"] == stage
    assert hint in result["first_divergence"]["hint"]
    assert result["first_divergence"]["cause"] == "state-not-restored"


@pytest.mark.parametrize(
    ("saves_after", "given", "reason"),
    [((), {}, "starts afresh"), ((2,), {"skip": 4, "steps": 3}, "lower --skip")],
)
def test_no_resume_within_the_recorded_steps_is_no_pass(saves_after, given, reason, tmp_path):
    result = check(tmp_path, given, saves_after=saves_after)
    assert result["verdict"] == "incomplete", describe(result)
    assert reason in result["reason"]
