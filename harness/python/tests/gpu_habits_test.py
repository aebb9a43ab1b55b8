"""What only a GPU's kernels and settings demand, as far as a CPU can show it."""

import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from forked import check_ranks
from unattended import check_function, describe

from twinstep.recording.step_writer import StepWriter
from twinstep.replay.arithmetic import RealDouble, Rounding
from twinstep.support.formats import allows_tf32
from twinstep.support.operators import Mode


class Calls(Mode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def call(self, operator, args, kwargs):
        self.arguments[operator.overloadpacket.__name__] = args
        return operator(*args, **kwargs)


def test_a_fused_optimizer_in_fp64_gets_its_counts_in_fp32():
    weight = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.AdamW([weight], 0.1, eps=0, weight_decay=0, fused=True)
    with Calls() as calls, RealDouble():
        optimizer.step()
    (weights,), *_, (count,) = calls.arguments["_fused_adamw_"]
    assert (weights.dtype, count.dtype) == (torch.float64, torch.float32)
    assert weight.tolist() == pytest.approx([0.9] * 3, abs=1e-14)


def test_the_rounded_operands_of_attention_keep_their_strides():
    query = torch.nn.Parameter(torch.randn(2, 3, 5, 4))
    padded = torch.randn(2, 1, 5, 8)[..., :4].expand(2, 3, 5, 4)
    with Calls() as calls, Rounding(lambda _: 8):
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, padded, query)
    given = calls.arguments["_scaled_dot_product_flash_attention_for_cpu"][1]
    assert given.stride() == padded.stride()
    assert torch.allclose(given, padded, rtol=2**-8) and given.equal(given.bfloat16())


def test_convolutions_have_tf32_by_default_and_products_do_not():
    assert allows_tf32(torch.nn.Conv1d(1, 1, 1))
    assert not allows_tf32(torch.nn.Linear(1, 1))
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert not allows_tf32(torch.nn.Conv1d(1, 1, 1))


def test_data_parallel_on_several_gpus_is_refused_in_a_sentence():
    def train():
        model = torch.nn.DataParallel(torch.nn.Linear(2, 2))
        model.device_ids = [0, 1]
        with mock.patch.object(model, "forward", model.module):
            model(torch.ones(2))

    assert "start the script with torchrun" in check_function(train)["reason"]


def train_while_the_recorder_is_slow():
    write = StepWriter.write
    StepWriter.write = lambda *given: time.sleep(3) or write(*given)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(6, 4)).square().mean().backward()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    optimizer.step()


@pytest.mark.long
@pytest.mark.timed
def test_ranks_wait_for_a_replay_beyond_the_scripts_time_limit():
    result = check_ranks(train_while_the_recorder_is_slow, 2, steps=1)
    assert result["verdict"] == "pass", describe(result)
