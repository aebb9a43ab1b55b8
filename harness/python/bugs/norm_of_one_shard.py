"""Under FSDP2, each rank clips by the norm of its own shard of the gradient."""

import toy
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import clip_grads_with_norm_, get_total_norm


def plain(seed: int) -> None:
    toy.train_plainly(seed, clip=True)


def fast(seed: int, broken: bool) -> None:
    model = toy.Model(seed)
    fully_shard(model, mesh=toy.mesh())
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        toy.loss(model, toy.share(toy.documents(seed, step))).backward()
        gradients = [weight.grad for weight in model.parameters()]
        if broken:
            # The other rank's shards never enter the norm.
            norm = get_total_norm([gradient.to_local() for gradient in gradients])
        else:
            norm = get_total_norm(gradients).full_tensor()
        clip_grads_with_norm_(model.parameters(), toy.MAX_NORM, norm)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast, distributed=True)
