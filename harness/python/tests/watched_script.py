"""Usage: watched_script.py plain|compiled|fsdp2|trainer. Prints a hash of its last state."""

import hashlib
import sys

import torch
import torch.distributed as dist
import transformers
from subjects import VOCABULARY, make_model
from torch.distributed.fsdp import fully_shard

way = sys.argv[1]
model = make_model("gpt2", n_embd=32, n_layer=2, n_head=4, use_cache=False)  # with dropout
if way == "fsdp2":
    dist.init_process_group("gloo")
    for each in (*model.transformer.h, model):
        fully_shard(each)
    torch.manual_seed(dist.get_rank())
if way == "trainer":
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(VOCABULARY, (64, 12))]
    settings = {"per_device_train_batch_size": 4, "save_strategy": "no", "report_to": []}
    arguments = transformers.TrainingArguments("out", max_steps=12, use_cpu=True, **settings)
    transformers.Trainer(model, arguments, train_dataset=rows).train()
else:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    called = torch.compile(model) if way == "compiled" else model
    for _ in range(12):
        for ids in torch.randint(VOCABULARY, (2, 3, 12)):
            (called(ids, labels=ids).loss / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

weights = (each.full_tensor() if way == "fsdp2" else each for each in model.parameters())
state = [*(each.detach() for each in weights), torch.get_rng_state()]
if way != "fsdp2" or dist.get_rank() == 0:
    print("hash", hashlib.sha256(b"".join(each.numpy().tobytes() for each in state)).hexdigest())
if way == "fsdp2":
    dist.destroy_process_group()
