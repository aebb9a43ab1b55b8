"""A few of the random signals of ci/checks/signals.py, and one to a launcher."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_random_signals_lose_nothing():
    script = ROOT / "ci/checks/signals.py"
    subprocess.run([sys.executable, script, os.environ["TWINSTEP_PROGRAM"], "5"], check=True)


def test_a_signal_to_one_launched_rank_saves_them_all(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    (tmp_path / "s.toml").write_text("steps = 1000000\nthreads = 1\nbatch.documents = 2")
    words = [
        os.environ["TWINSTEP_PROGRAM"],
        "train",
        tmp_path / "s.toml",
        "--out",
        tmp_path / "out",
    ]
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    place |= {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(words, env=os.environ | place | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        log = tmp_path / "out/log.jsonl"
        while not log.exists() and all(rank.poll() is None for rank in ranks):
            time.sleep(0.01)
        ranks[1].send_signal(signal.SIGTERM)
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert (tmp_path / f"out/checkpoint-{len(log.read_text().splitlines()):010}").exists()
