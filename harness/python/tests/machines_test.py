"""Ranks on two machines, each under its own `check`. Network namespaces stand in for those."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from commands import HERE
from unattended import describe

pytestmark = pytest.mark.long
ADDRESSES = ("10.77.0.1", "10.77.0.2")
SCRIPT = f"""
import sys
sys.path.insert(0, {str(HERE)!r})
import torch, sampled_ranks_test
torch.distributed.init_process_group("gloo")
sampled_ranks_test.train(sys.argv[1:])
"""


def ip(*words):
    return subprocess.run(["ip", *words], capture_output=True, check=False).returncode == 0


@pytest.fixture
def machines():
    names = [f"twinstep-{os.getpid()}-{number}" for number in range(2)]
    try:
        if not shutil.which("ip") or not all(ip("netns", "add", each) for each in names):
            pytest.skip("network namespaces cannot be made here")
        cable = ("type", "veth", "peer", "name", "cable", "netns", names[1])
        assert ip("-n", names[0], "link", "add", "cable", *cable)
        for name, address in zip(names, ADDRESSES, strict=True):
            assert ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            assert all(ip("-n", name, "link", "set", each, "up") for each in ("lo", "cable"))
        yield names
    finally:
        for each in names if shutil.which("ip") else ():
            ip("netns", "delete", each)


@pytest.fixture
def check_on_both(machines, tmp_path):
    def check(flags, *habits):
        (tmp_path / "train.py").write_text(SCRIPT)
        running = [
            subprocess.Popen(
                [
                    *("ip", "netns", "exec", name, os.environ["TWINSTEP_PROGRAM"], "check", *flags),
                    *("--steps", "2", "--json", f"{number}.json", "--"),
                    *(sys.executable, "-m", "torch.distributed.run", "--nnodes", "2"),
                    *("--node-rank", str(number), "--master-addr", ADDRESSES[0]),
                    *("train.py", *habits),
                ],
                cwd=tmp_path,
                env=os.environ | {"GLOO_SOCKET_IFNAME": "cable"},
            )
            for number, name in enumerate(machines)
        ]
        codes = [each.wait() for each in running]
        files = (tmp_path / f"{number}.json" for number in range(2))
        return codes, [json.loads(each.read_text())["scenarios"][0] for each in files]

    return check


@pytest.mark.parametrize("effort", ["quick", "full"])
def test_both_machines_give_the_verdict(check_on_both, effort):
    codes, results = check_on_both(["--effort", effort], "bf16")
    assert codes == [0, 0], list(map(describe, results))
    assert [("sampled" in each) for each in results] == [effort == "quick"] * 2

    codes, results = check_on_both(["--effort", effort], "a kernel", "ddp")
    assert codes == [1, 1], list(map(describe, results))
    assert results[1]["first_divergence"]["module"] == "model.layers.1.post_attention_layernorm"
