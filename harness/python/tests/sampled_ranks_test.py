"""Sampled steps on several ranks, each of which judges its own modules."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from forked import check_ranks
from model_kinds import family, spoil_argument, with_images
from subjects import make_documents, make_model, padded, targets_in
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from unattended import describe

from twinstep.capture.sampling import structure

pytestmark = pytest.mark.long
DOCUMENTS = make_documents(32, 40)


def sharded(model, habits):
    shape = (2, 2) if "replicas" in habits else (dist.get_world_size(),)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    compute = torch.bfloat16 if "bf16" in habits else None
    reduce = torch.float32 if "reduce in fp32" in habits else None
    shard = partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(compute, reduce))
    decoder = model.get_decoder()
    for number, layer in enumerate(decoder.layers):
        if "checkpoints" in habits:
            layer = decoder.layers[number] = checkpoint_wrapper(layer)
        shard(layer)
    for each in (decoder.embed_tokens, decoder.norm, model.lm_head) if "ends" in habits else ():
        shard(each)
    return shard(model)


def train(habits, name="llama"):
    structure.LARGE_MODEL = 0
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = make_model(hidden_size=96, use_cache=False) if name == "llama" else family(name)
    layer = model.get_decoder().layers[1]
    if "a kernel" in habits and rank == 1:
        spoil_argument(layer.post_attention_layernorm, 0, 1.1)
    model = (
        torch.nn.parallel.DistributedDataParallel(model)
        if "ddp" in habits
        else sharded(model, habits)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    collate = partial(with_images, name) if name == "llava" else padded
    for step in (DOCUMENTS[:16], DOCUMENTS[16:]):
        for number, documents in enumerate((step[:8][rank::ranks], step[8:][rank::ranks])):
            if "no sync" in habits:
                model.set_requires_gradient_sync(number == 1)
            (
                model(**collate(documents)).loss * ranks * targets_in(documents) / targets_in(step)
            ).backward()
        if "a shard's gradient" in habits and rank == 1:
            layer.mlp.up_proj.weight.grad.to_local().mul_(1.02)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if "a shard's rate" in habits and rank == 1:
            optimizer.param_groups[0]["lr"] = 1.01e-2
        optimizer.step()
        if "no zero_grad" not in habits:
            optimizer.zero_grad()


def check(verdict, *habits, ranks=2, name="llama"):
    result = check_ranks(partial(train, habits, name), ranks, steps=2, may_sample=True)
    assert result["verdict"] == verdict, describe(result)
    assert "sampled" in result, result["notices"]
    return result.get("first_divergence") or result


@pytest.mark.parametrize(
    "habits",
    [
        (),
        ("ddp",),
        ("bf16", "no sync"),
        ("bf16", "reduce in fp32", "checkpoints"),
        ("ends", "bf16"),
    ],
    ids=str,
)
def test_every_rank_is_sampled(habits):
    assert check("pass", *habits)["sampled"]["row_tokens"] == 2 * 2 * 16


def test_uneven_shards_and_replicas():
    check("pass", ranks=3)
    check("pass", "replicas", ranks=4)


@pytest.mark.parametrize("name", ["qwen3_next", "llava"])
def test_other_kinds_under_fsdp2(name):
    check("pass", "bf16", name=name)


@pytest.mark.parametrize("habits", [("ddp",), ("bf16",)], ids=str)
def test_a_kernel_that_is_wrong_on_one_rank_is_named_with_it(habits):
    found = check("fail", "a kernel", *habits)
    assert found["module"] == "model.layers.1.post_attention_layernorm"
    assert "on rank 1" in found["hint"]


@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        ("a shard's gradient", "gradient"),
        ("a shard's rate", "update"),
        ("no zero_grad", "gradient"),
    ],
)
def test_faults_between_the_ranks(fault, stage):
    assert check("fail", fault, "bf16", "reduce in fp32")["stage"] == stage
