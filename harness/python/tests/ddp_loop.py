"""Usage: ddp_loop.py TRACE RANK FAULT. One of two ranks."""

import sys

import torch
import torch.distributed as dist
from subjects import in_groups, make_documents, make_model, padded, targets_in

import twinstep

trace, rank, fault = sys.argv[1], int(sys.argv[2]), sys.argv[3]
dist.init_process_group("gloo", f"file://{trace}.store", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(make_model())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

with twinstep.Recorder(model, optimizer, trace) as recorder:
    for step in in_groups(make_documents(), 8):
        own = step[rank::2]
        loss = model(**padded(own)).loss
        if fault != "local-count":
            loss = loss * 2 * targets_in(own) / targets_in(step)  # DDP takes the ranks' mean
        recorder.add_loss(loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
