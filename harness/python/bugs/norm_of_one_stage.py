"""Each pipeline stage clips by the norm of its own parameters' gradient."""

import torch
import torch.distributed as dist
import toy
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.utils import clip_grads_with_norm_, get_total_norm


def plain(seed: int) -> None:
    toy.train_plainly(seed, clip=True)


def fast(seed: int, broken: bool) -> None:
    rank = dist.get_rank()
    model = toy.pipeline_part(seed, rank)
    stage = PipelineStage(model, rank, toy.RANKS, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=toy.cross_entropy)
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        tokens = toy.documents(seed, step)
        if rank == 0:
            schedule.step(tokens[:, :-1])
        else:
            schedule.step(target=tokens[:, 1:])
        if broken:
            # This function sees only the parameters of this stage.
            torch.nn.utils.clip_grad_norm_(model.parameters(), toy.MAX_NORM)
        else:
            squares = get_total_norm([weight.grad for weight in model.parameters()]).square()
            dist.all_reduce(squares)
            clip_grads_with_norm_(model.parameters(), toy.MAX_NORM, squares.sqrt())
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast, distributed=True)
