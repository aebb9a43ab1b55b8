"""Usage: cost_subject.py [KEY=NUMBER]... Three steps of a Llama under bf16 autocast, at any size.

It is a subject for ci/measure/check-cost. With `ranks`, it forks those and shards under FSDP2.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

sizes = {"micro_batches": 2, "rows": 2, "length": 256, "vocabulary": 8192}
sizes |= {"width": 512, "layers": 8, "ranks": 1, "autocast": 1}
sizes |= {key: int(value) for key, value in (each.split("=") for each in sys.argv[1:])}

store, rank = Path(tempfile.mkdtemp(), "store").as_uri(), 0
for number in range(1, sizes["ranks"]):
    if rank == 0 and os.fork() == 0:
        rank = number
        os.dup2(os.open(os.devnull, os.O_WRONLY), 0)  # check_cost.py counts updates there

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=sizes["vocabulary"],
    hidden_size=sizes["width"],
    intermediate_size=sizes["width"] * 11 // 4,
    num_hidden_layers=sizes["layers"],
    num_attention_heads=sizes["width"] // 64,
    use_cache=False,
)
model = transformers.LlamaForCausalLM(config)
if sizes["ranks"] > 1:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store, rank=rank, world_size=sizes["ranks"])
    for each in (*model.model.layers, model):
        fully_shard(each, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
torch.manual_seed(rank)
autocast = bool(sizes["autocast"]) and sizes["ranks"] == 1
shape = (3, sizes["micro_batches"], sizes["rows"], sizes["length"])
for step in torch.randint(sizes["vocabulary"], shape):
    for ids in step:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids).loss / len(step)
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
