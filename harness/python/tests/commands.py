"""What the tests of the program on real processes share."""

import os
import sys
from pathlib import Path

HERE = Path(__file__).parent
TRAINERS = Path(os.environ.get("TWINSTEP_SHARED", HERE.parents[3] / "shared"), "trainers")
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
    *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
]
LOOP = """
import os, sys, tempfile, torch
from pathlib import Path
model = torch.nn.Linear(4, 5)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
def train(steps, model=model):
    for _ in range(steps):
        logits = model(torch.randn(6, 4))
        torch.nn.functional.cross_entropy(logits, torch.randint(5, (6,))).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def is_running(pid):
    return Path("/proc", str(pid)).exists()
