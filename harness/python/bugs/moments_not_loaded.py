"""A distributed checkpoint is loaded into a new optimizer's empty state, and fills nothing."""

from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import toy
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard


def state(model: toy.Model, optimizer: torch.optim.Optimizer, broken: bool) -> dict[str, Any]:
    if broken:
        # A new AdamW has no moments yet, and dcp.load reads only the keys that it is given.
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    model_state, optimizer_state = get_state_dict(model, optimizer)  # creates missing moments
    return {"model": model_state, "optimizer": optimizer_state}


def train(run: toy.Run) -> None:
    model = toy.Model(run.seed)
    fully_shard(model, mesh=toy.mesh())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if run.resume:
        saved = state(model, optimizer, run.broken)
        dcp.load(saved, checkpoint_id=run.folder)
        if run.broken:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        else:
            set_state_dict(
                model,
                optimizer,
                model_state_dict=saved["model"],
                optim_state_dict=saved["optimizer"],
            )

    for step in run.steps:
        toy.loss(model, toy.share(toy.documents(run.seed, step))).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step + 1 == toy.SAVE_AFTER:
            dcp.save(state(model, optimizer, run.broken), checkpoint_id=run.folder)


if __name__ == "__main__":
    toy.main_with_resume(train, distributed=True)
