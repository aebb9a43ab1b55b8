"""Usage: timed_script.py [KEY=VALUE]... A small GPT on documents of mixed lengths, to be timed.

layout: padded, or packed. recompute: reentrant, or saved. ranks: ddp, or fsdp. frozen: 1 trains
only the last block's MLP. slow: loader, optimizer, or a module's path, which then takes `delay`
seconds more. With clock=virtual nothing else takes time.
"""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

VOCABULARY, HEADS, LAYERS = 300, 4, 3
LENGTHS = (64, 9, 30, 17, 41, 12, 25, 18)
DEFAULTS = {"layout": "padded", "width": "32", "stretch": "1", "steps": "1000", "delay": "0.01"}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, mask):
        qkv = self.qkv(functional.layer_norm(x, x.shape[-1:])).unflatten(-1, (3, HEADS, -1))
        mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), mask)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(functional.layer_norm(x, x.shape[-1:]))


class GPT(nn.Module):
    def __init__(self, width, recompute):
        super().__init__()
        self.embedding, self.recompute = nn.Embedding(VOCABULARY, width), recompute
        self.blocks = nn.ModuleList(Block(width) for _ in range(LAYERS))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, input_ids, position_ids):
        document = (position_ids == 0).cumsum(1)
        x, mask = self.embedding(input_ids), (document[:, :, None] == document[:, None]).tril()
        for block in self.blocks:
            if self.recompute:
                x = checkpoint(block, x, mask[:, None], use_reentrant=self.recompute == "reentrant")
            else:
                x = block(x, mask[:, None])
        return self.head(x)


def batch_of(lengths, layout):
    """Tokens, positions and targets. Padding has no mask."""
    documents = [torch.randint(1, VOCABULARY, (each,)) for each in lengths]
    for each in documents:
        each[:3] = torch.tensor([5, 6, 7])
    targets = [functional.pad(each[1:], (0, 1), value=-100) for each in documents]
    if layout == "packed":
        positions = [torch.arange(each) for each in lengths]
        return (torch.cat(each)[None] for each in (documents, positions, targets))
    ids = nn.utils.rnn.pad_sequence(documents, True)
    positions = torch.arange(ids.shape[1]).expand_as(ids)
    return ids, positions, nn.utils.rnn.pad_sequence(targets, True, -100)


def use_virtual_clock():
    now = 0.0

    def advance(seconds=1e-7):
        nonlocal now
        now += seconds
        return now

    time.perf_counter = time.sleep = advance


def main(given):
    if given.get("clock") == "virtual":
        use_virtual_clock()

    def delay(*_):
        time.sleep(float(given["delay"]))

    torch.manual_seed(0)
    model, slow = GPT(int(given["width"]), given.get("recompute")), given.get("slow", "")
    if given.get("frozen"):
        model.requires_grad_(False).blocks[-1].mlp.requires_grad_()
    if slow.startswith("blocks"):
        path, _, direction = slow.partition(":")
        module = model.get_submodule(path)
        (module.register_full_backward_hook if direction else module.register_forward_hook)(delay)
    if given.get("ranks"):
        dist.init_process_group("gloo")
    if given.get("ranks") == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    if given.get("ranks") == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for each in (*model.blocks, model):
            fully_shard(each)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    if slow == "optimizer":
        optimizer.register_step_post_hook(delay)
    lengths = [each * int(given["stretch"]) for each in LENGTHS]
    for _ in range(int(given["steps"])):
        if slow == "loader":
            delay()
        ids, positions, targets = batch_of(lengths, given["layout"])
        logits = model(ids, positions)
        functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main(DEFAULTS | dict(each.split("=") for each in sys.argv[1:]))
