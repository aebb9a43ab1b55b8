"""`--case`: a script that shows a failure without Twinstep, and passes once that is mended."""

import os
import shlex
import subprocess
import sys

import pytest
import tomllib
import torch
from commands import HERE

SCRIPT = """
import sys, torch
from torch import nn
from torch.nn import functional

FAULT = 1.1
kind = sys.argv[1]


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, d):
        (x,) = ctx.saved_tensors
        return d * x.sigmoid() * (1 + x * (1 - x.sigmoid())) * (FAULT if kind == "kernel" else 1)


class Block(nn.Module):
    def __init__(self, is_plain):
        super().__init__()
        self.linear, self.is_plain = nn.Linear(8, 8), is_plain

    def forward(self, x):
        if kind == "leak":
            x = x + (FAULT - 1) * x.roll(-1, 1)
        if kind == "nan":
            x = (x.square() - 10 * (FAULT - 1) + 0.1).sqrt()
        return Swish.apply(self.linear(x)) * (1 if self.is_plain or kind != "module" else FAULT)


class Momentum(torch.optim.SGD):
    def step(self):
        super().step()
        with torch.no_grad():
            for each in self.param_groups[0]["params"]:
                each -= (FAULT - 1) * each.grad


def build(is_plain=True):
    return nn.Sequential(nn.Embedding(32, 8), Block(is_plain), nn.Linear(8, 32))


def fast_norm(self, x):
    return FAULT * self.weight * x * torch.rsqrt(x.square().mean(-1, True) + self.variance_epsilon)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = build(is_plain="--plain" in sys.argv)
    if kind == "patch":
        import transformers
        transformers.models.llama.modeling_llama.LlamaRMSNorm.forward = fast_norm
        sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, vocab_size=32)
        config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
        model = transformers.LlamaForCausalLM(config)
    optimizer = (Momentum if kind == "update" else torch.optim.SGD)(model.parameters(), 0.1)
    open("started", "a").close()
    for step in torch.randint(32, (3, 2, 6, 17)):
        for ids in step:
            output = model(ids[:, :-1])
            loss = functional.cross_entropy(getattr(output, "logits", output).mT, ids[:, 1:])
            (loss if kind == "loop" else loss / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
"""
BUGS = HERE.parent / "bugs"
SCENARIOS = sorted((HERE.parents[2] / "scenarios" / "scripts").glob("*.toml"))
#: The others lie in the data, a norm that is reported, or a checkpoint.
IN_A_LINK = [
    bug["script"]
    for bug in (tomllib.loads(each.read_text())["bug"] for each in SCENARIOS)
    if bug["against"] == "base" and bug["stage"] in ("loss", "gradient", "update")
]


def run_case(folder):
    """Where Twinstep cannot be imported."""
    environment = {key: each for key, each in os.environ.items() if key != "PYTHONPATH"}
    text = (folder / "case" / "repro.py").read_text()
    assert "import twinstep" not in text
    assert len(text.splitlines()) < 90
    start = "import runpy, sys; sys.modules['twinstep'] = None; runpy.run_path('case/repro.py')"
    done = subprocess.run(
        [sys.executable, "-B", "-c", start],
        env=environment,
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )
    assert "expected" in done.stdout, done.stderr
    return done.returncode


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("kernel", []),
        ("module", ["--reference", "train.py:build"]),
        ("module", ["--base", f"{sys.executable} train.py module --plain"]),
        ("patch", []),
        ("leak", []),
        ("nan", []),
        ("update", []),
    ],
)
def test_a_case_fails_until_its_code_is_mended(kind, flags, check, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    code, result, _ = check("--case", "case", *flags, "--", sys.executable, "train.py", kind)
    assert code == 1
    assert "holds your data" in result["notices"][-1]
    assert run_case(tmp_path) == 1
    case = torch.load(tmp_path / "case" / "case.pt", weights_only=False)
    assert kind == "update" or len(case.inputs[0][0]) == 1  # of 6 examples

    script.write_text(script.read_text().replace("FAULT = 1.1", "FAULT = 1"))
    assert run_case(tmp_path) == 0
    assert not (tmp_path / "started").exists()


@pytest.mark.long
def test_a_fault_of_the_loop_is_shown_by_its_numbers(check, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = check("--case", "case", "--", sys.executable, "train.py", "loop")[1]
    assert "the run's own numbers" in result["notices"][-1]
    assert run_case(tmp_path) == 1


@pytest.mark.long
@pytest.mark.parametrize("kind", ["kernel", "nan"])
def test_a_watched_incident_has_its_case(kind, program, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # which the script makes
    (tmp_path / "train.py").write_text(SCRIPT)
    words = ["--out", "watched", "--case", "case", "--", sys.executable, "train.py", kind]
    assert "holds your data" in program("watch", *words)[1]["notices"][-1]
    assert run_case(tmp_path) == 1


def test_a_folder_with_files_is_refused(check, script, tmp_path):
    (tmp_path / "case").mkdir()
    (tmp_path / "case" / "repro.py").write_text("mine")
    assert check("--case", "case", *script("train(3)"))[0] == 2
    assert (tmp_path / "case" / "repro.py").read_text() == "mine"


@pytest.mark.long
@pytest.mark.parametrize("name", IN_A_LINK)
def test_each_script_of_the_catalogue_has_its_case(name, check, tmp_path):
    command = [sys.executable, str(BUGS / name)]
    base = shlex.join([*command, "--plain"])
    code, result, _ = check("--case", "case", "--base", base, "--", *command, "--broken")
    assert code == 1
    if result["first_divergence"]["cause"] == "replicas-differ":  # which lies between the ranks
        assert "no case was written" in result["notices"][-1]
    else:
        assert run_case(tmp_path) == 1
