"""A pipeline schedule divides the gradients that earlier calls have accumulated, too."""

import torch
import torch.distributed as dist
import toy
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

CALLS = 2  # of the schedule, in one update
MICRO_BATCHES = 2  # in one call


def plain(seed: int) -> None:
    toy.train_plainly(seed)


def fast(seed: int, broken: bool) -> None:
    def loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return toy.cross_entropy(logits, targets) / (CALLS if broken else CALLS * MICRO_BATCHES)

    rank = dist.get_rank()
    model = toy.pipeline_part(seed, rank)
    stage = PipelineStage(model, rank, toy.RANKS, torch.device("cpu"))
    # Broken: the division by the micro-batches is left to the schedule. It divides all of .grad
    # after each call, so the first call's gradient is divided twice.
    schedule = ScheduleGPipe(stage, MICRO_BATCHES, loss_fn=loss, scale_grads=broken)
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        for tokens in toy.documents(seed, step).chunk(CALLS):
            if rank == 0:
                schedule.step(tokens[:, :-1])
            else:
                schedule.step(target=tokens[:, 1:])
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast, distributed=True)
