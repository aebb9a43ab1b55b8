"""Liger's rotary embedding and fused loss, which overwrite their inputs."""

import json
import subprocess
from pathlib import Path

import pytest
from unattended import describe

from twinstep.verdict import find_program

HERE = Path(__file__).parent


@pytest.mark.downloads
@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize(
    ("fault", "module"), [("", None), ("rotary", "self_attn"), ("loss", "")], ids=str
)
def test_its_kernels_pass_and_their_faults_are_named(size, fault, module, tmp_path):
    environment = subprocess.check_output([HERE.parents[2] / "ci/environment", "liger"], text=True)
    script = [Path(environment.strip(), "bin/python"), HERE / "liger_loop.py", size, fault]
    subprocess.run([find_program(), "check", "--json", "result.json", "--", *script], cwd=tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())["scenarios"][0]

    assert result["verdict"] == ("fail" if fault else "pass"), describe(result)
    if fault:
        found = result["first_divergence"]
        assert (found["module"].split(".")[-1], found["direction"]) == (module, "backward")
    else:
        assert ("sampled" in result) == (size == "large")
