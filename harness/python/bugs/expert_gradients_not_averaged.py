"""Under expert parallelism, the experts get the sum of the ranks' gradients, not the mean."""

import torch
import toy
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


def plain(seed: int) -> None:
    toy.train_plainly(seed, experts=True)


def spread(experts: toy.Experts, mesh: DeviceMesh) -> None:
    """Gives each rank half of the experts, and sends the tokens to them and back."""

    def send(_: toy.Experts, inputs: tuple[torch.Tensor]) -> DTensor:
        return DTensor.from_local(inputs[0], mesh, [Shard(1)]).redistribute(mesh, [Shard(0)])

    def bring_back(_: toy.Experts, inputs: tuple[DTensor], output: DTensor) -> torch.Tensor:
        return output.redistribute(mesh, [Shard(1)]).to_local()

    experts.up = torch.nn.Parameter(distribute_tensor(experts.up, mesh, [Shard(0)]))
    experts.down = torch.nn.Parameter(distribute_tensor(experts.down, mesh, [Shard(0)]))
    experts.register_forward_pre_hook(send)
    experts.register_forward_hook(bring_back)


def fast(seed: int, broken: bool) -> None:
    mesh = toy.mesh()
    model = toy.Model(seed, experts=True)
    for block in model.blocks.values():
        spread(block.mlp.experts, mesh)
    expert_weights = {weight for weight in model.parameters() if isinstance(weight, DTensor)}
    fully_shard(model, mesh=mesh, ignored_params=expert_weights)
    # An expert's gradient sums over the tokens of both ranks, while FSDP2 averages the others.
    # Broken: nothing makes up for that.
    if not broken:
        for weight in expert_weights:
            weight.register_hook(lambda gradient: gradient / toy.RANKS)
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        toy.loss(model, toy.share(toy.documents(seed, step))).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast, distributed=True)
