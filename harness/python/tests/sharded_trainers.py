"""One training, in each layout and with planted faults. It starts its own ranks."""

import argparse
import os
import tempfile
import time
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

VOCABULARY, WIDTH, DOCUMENTS, MICRO_BATCHES, MAX_NORM = 38, 16, 8, 2, 0.1
RANKS = {"plain": 1, "fsdp2+tp": 4, "hsdp": 4, "fsdp2+pipeline": 4}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        so_far = x.cumsum(1) / torch.arange(1, x.shape[1] + 1, dtype=x.dtype)[:, None]
        return x + self.down(self.up(self.norm(so_far)).tanh())


def build(options):
    """The model, its blocks, and those of their layers that are cut by columns and by rows."""
    torch.manual_seed(options.seed)
    if not options.llama:
        parts = {"embed": nn.Embedding(VOCABULARY, WIDTH), "first": Block(), "second": Block()}
        model = nn.Sequential(OrderedDict(parts | {"head": nn.Linear(WIDTH, VOCABULARY)}))
        return model, [model.first, model.second], ["up"], ["down"]
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)
    columns = ["mlp.gate_proj", "mlp.up_proj", *(f"self_attn.{each}_proj" for each in "qkv")]
    return model, list(model.model.layers), columns, ["mlp.down_proj", "self_attn.o_proj"]


def loss_of(output, ids):
    logits = getattr(output, "logits", output).float()
    return cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def adamw(model):
    groups = [
        {"params": [each for each in model.parameters() if each.dim() != 1]},
        {"params": [each for each in model.parameters() if each.dim() == 1]},
    ]
    return torch.optim.AdamW([each for each in groups if each["params"]], lr=0.01, foreach=False)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def squares_of(tensor):
    squares = tensor.float().square().sum()
    return squares.full_tensor() if hasattr(squares, "full_tensor") else squares


class Trainer:
    """One process, and the parts that the layouts share."""

    share, shares = 0, 1  # of the data

    def __init__(self, options):
        self.options, self.fault = options, options.fault
        self.model, self.blocks, self.columns, self.rows = build(options)
        self.shard()
        self.optimizer = adamw(self.model)

    def shard(self):
        pass

    def backward(self, batch):
        for ids in batch.chunk(MICRO_BATCHES):
            (loss_of(self.model(ids), ids) / MICRO_BATCHES).backward()

    def gradients(self):
        return [each.grad for each in self.model.parameters() if each.grad is not None]

    def squared_norm(self):
        return sum(map(squares_of, self.gradients()))

    def clip(self):
        own_squares = sum(local(each).float().square().sum() for each in self.gradients())
        if self.fault == "norm-of-a-shard":
            for each in self.gradients():
                local(each).mul_((MAX_NORM / own_squares.sqrt()).clamp(max=1))
            return
        if self.fault == "replicas-counted":
            dist.all_reduce(own_squares)
        norm = (own_squares if self.fault == "replicas-counted" else self.squared_norm()).sqrt()
        nn.utils.clip_grads_with_norm_(self.model.parameters(), MAX_NORM, norm, foreach=False)

    def step(self, batch):
        self.backward(batch)
        self.clip()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self):
        rank = dist.get_rank() if dist.is_initialized() else 0
        data = torch.Generator().manual_seed(self.options.seed + 1)
        for step in range(self.options.steps):
            batch = torch.randint(VOCABULARY, (DOCUMENTS, 12), generator=data)
            if step == 1 and rank == 1 and self.fault in ("dies", "hangs"):
                print(f"rank 1 is process {os.getpid()}")
                os._exit(3) if self.fault == "dies" else time.sleep(1000)
            self.step(batch.chunk(self.shares)[0 if self.fault == "same-data" else self.share])


class Plain(Trainer):
    def clip(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)


class Ddp(Plain):
    def shard(self):
        self.share, self.shares = dist.get_rank(), dist.get_world_size()
        self.model = nn.parallel.DistributedDataParallel(self.model)
        self.model.require_backward_grad_sync = self.fault != "not-reduced"


class OnMesh(Trainer):
    """FSDP2, tensor parallelism, or both."""

    def shard(self):
        shape = {
            "fsdp2": {"dp": 2},
            "hsdp": {"copies": 2, "dp": 2},
            "tp": {"tp": 2},
            "fsdp2+tp": {"dp": 2, "tp": 2},
        }[self.options.layout]
        mesh = dist.init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
        if "tp" in shape:
            self.cut(mesh["tp"])
        if "dp" in shape:
            self.fully_shard(mesh if "copies" in shape else mesh["dp"], self.model)

    def cut(self, mesh):
        from torch.distributed.tensor import parallel

        for block in self.blocks:
            plan = {each: parallel.ColwiseParallel() for each in self.columns}
            plan |= {each: parallel.RowwiseParallel() for each in self.rows}
            parallel.parallelize_module(block, mesh, plan)
            if self.fault == "summed-again":  # as if the gradient were each rank's part of a sum
                block.get_submodule(self.rows[0]).weight.register_hook(lambda each: 2 * each)
        if self.fault == "own-init":
            next(self.model.parameters()).data += 0.01 * dist.get_rank()

    def fully_shard(self, mesh, model):
        from torch.distributed import fsdp

        self.shares = mesh.size()
        self.share = mesh.mesh.flatten().tolist().index(dist.get_rank())
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if self.options.bf16 else None)
        ignored = {next(model.parameters())} if self.fault == "not-reduced" else None
        for each in (*(block for block in self.blocks if block in set(model.modules())), model):
            fsdp.fully_shard(each, mesh=mesh, mp_policy=policy, ignored_params=ignored)

    def backward(self, batch):
        super().backward(batch)
        if self.fault == "divided-by-mesh":
            for each in self.gradients():
                each.div_(2)

    def clip(self):
        if self.fault == "not-reduced" or (self.options.layout == "fsdp2" and not self.fault):
            nn.utils.clip_grad_norm_(
                [each for each in self.model.parameters() if hasattr(each, "to_local")], MAX_NORM
            )
        else:
            super().clip()


class Fsdp1(Trainer):
    def shard(self):
        from torch.distributed import fsdp

        self.share, self.shares = dist.get_rank(), dist.get_world_size()
        self.model = fsdp.FullyShardedDataParallel(
            self.model,
            device_id=torch.device("cpu"),
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({type(self.blocks[0])}),
            use_orig_params=self.options.layout == "fsdp1-orig",
            mixed_precision=fsdp.MixedPrecision(torch.bfloat16) if self.options.bf16 else None,
        )

    def clip(self):
        if self.fault == "norm-of-a-shard":
            nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        else:
            self.model.clip_grad_norm_(MAX_NORM)


class Pipeline(OnMesh):
    def shard(self):
        from torch.distributed import pipelining

        mesh = dist.init_device_mesh(
            "cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "pp")
        )
        self.group, self.index = mesh.get_group("pp"), mesh.get_local_rank("pp")
        self.model = self.model[2 * self.index : 2 * self.index + 2]
        if mesh["dp"].size() > 1:
            self.fully_shard(mesh["dp"], self.model)
        stage = pipelining.PipelineStage(
            self.model, self.index, 2, torch.device("cpu"), group=self.group
        )
        self.schedule = pipelining.Schedule1F1B(
            stage, MICRO_BATCHES, loss_of, scale_grads=self.fault != "not-averaged"
        )

    def backward(self, batch):
        self.schedule.step(batch) if self.index == 0 else self.schedule.step(target=batch)

    def squared_norm(self):
        squares = super().squared_norm()
        dist.all_reduce(squares, group=self.group)
        return squares


class Zero(Trainer):
    def __init__(self, options):
        super().__init__(options)
        deepspeed = import_deepspeed()
        self.share, self.shares = dist.get_rank(), dist.get_world_size()
        stage = {"stage": int(options.layout[-1]), "stage3_param_persistence_threshold": 20}
        config = {
            "train_batch_size": DOCUMENTS,
            "gradient_accumulation_steps": MICRO_BATCHES,
            "gradient_clipping": MAX_NORM,
            "zero_optimization": stage
            | {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096},
            "bf16": {"enabled": options.bf16},
        }
        self.engine = deepspeed.initialize(
            model=self.model, optimizer=self.optimizer, config=config
        )[0]
        if self.fault == "norm-of-a-shard":
            self.engine.optimizer.scaled_global_norm = self.own_norm
        if self.fault == "stale-weights":
            self.engine.optimizer._reassign_or_swap_out_partitioned_parameters = lambda _: None

    def own_norm(self):
        parts = self.engine.optimizer.averaged_gradients.values()
        return torch.cat([each.flatten() for group in parts for each in group]).float().norm()

    def step(self, batch):
        for ids in batch.chunk(MICRO_BATCHES):
            loss = loss_of(self.engine(ids), ids)
            self.engine.backward(loss / MICRO_BATCHES if self.fault == "divided-twice" else loss)
            self.engine.step()


def import_deepspeed():
    """For a CPU, and with nothing to compile."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


TRAINERS = {
    "plain": Plain,
    "ddp": Ddp,
    **dict.fromkeys(("fsdp2", "hsdp", "tp", "fsdp2+tp"), OnMesh),
    **dict.fromkeys(("fsdp1", "fsdp1-orig"), Fsdp1),
    **dict.fromkeys(("pipeline", "fsdp2+pipeline"), Pipeline),
    **dict.fromkeys(("zero1", "zero2", "zero3"), Zero),
}


def run_rank(rank, ranks, folder, work):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(ranks)}
    os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    work()
    dist.destroy_process_group()


def on_ranks(ranks, work):
    if ranks == 1:
        return work()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run_rank, (ranks, folder, work), ranks, start_method="fork"
        )


def parse(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=TRAINERS)
    parser.add_argument("fault", nargs="?", default="")
    parser.add_argument("--llama", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=4)
    return parser.parse_args(words)


def train(options):
    TRAINERS[options.layout](options).train()


def ranks_of(options):
    return RANKS.get(options.layout, 2)


if __name__ == "__main__":
    given = parse()
    on_ranks(ranks_of(given), lambda: train(given))
