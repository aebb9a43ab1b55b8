"""Usage: slow_starter.py FACTOR

Trains for a tenth of the time that it took to start. Each step takes FACTOR times what it needs.
"""

import sys
import time

LAUNCHED = time.perf_counter()


def main(factor):
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(256, 256), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    start_up, needed, steps = time.perf_counter() - LAUNCHED, 0.0, 0
    while needed < start_up / 10 or steps < 5:
        # A gate stops the process between its turns, and this clock with it.
        began = time.process_time()
        ids = torch.randint(256, (8, 64))
        nn.functional.cross_entropy(model(ids).mT, ids.roll(1, 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.process_time() - began
        while time.process_time() < began + factor * seconds:
            pass
        needed, steps = needed + seconds, steps + 1


main(float(sys.argv[1]))
