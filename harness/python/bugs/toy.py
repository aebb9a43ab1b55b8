"""What the bug scripts share: a tiny language model, seeded data, the command line and the ranks.

Everything random is drawn as integers, so a run in fp64 gets the same weights and data as in fp32.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn import functional

VOCABULARY = 32
WIDTH = 16
HIDDEN = 24
EXPERTS = 4
DOCUMENTS = 8  # in one update
LENGTH = 12  # targets in one document
TARGETS = DOCUMENTS * LENGTH
PROMPT = 4  # targets that belong to the prompt, in a document that has one
GROUP = 4  # completions of one prompt
RANKS = 2
UPDATES = 6
SAVE_AFTER = 3
MAX_NORM = 0.1  # low enough that every update is clipped


class Mlp(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.up(x)))


class Experts(nn.Module):  # type: ignore[misc]
    """Stacked MLPs. The input and the output are [expert, token, width]."""

    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.zeros(EXPERTS, WIDTH, HIDDEN))
        self.down = nn.Parameter(torch.zeros(EXPERTS, HIDDEN, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(functional.silu(torch.bmm(x, self.up)), self.down)


class Mixture(nn.Module):  # type: ignore[misc]
    """Gives each token to its two best experts, and keeps the last routing for balance_loss."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = Experts()

    def forward(self, x: Tensor) -> Tensor:
        self.router_logits = self.router(x)
        best = self.router_logits.topk(2).indices
        self.chosen = functional.one_hot(best, EXPERTS).sum(-2)
        gates = self.router_logits.softmax(-1) * self.chosen
        # Every expert computes every token. The gates are zero for those that it was not given.
        outputs = self.experts(x.flatten(0, 1).repeat(EXPERTS, 1, 1))
        return torch.einsum("etw,te->tw", outputs, gates.flatten(0, 1)).view_as(x)


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, experts: bool) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.mlp = Mixture() if experts else Mlp()

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        x = x + self.out(functional.scaled_dot_product_attention(query, key, value, is_causal=True))
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):  # type: ignore[misc]
    """A causal language model of two blocks. A pipeline stage sets the parts it lacks to None."""

    def __init__(self, seed: int, experts: bool = False) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({str(index): Block(experts) for index in range(2)})
        self.norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        generator = torch.Generator().manual_seed(seed)
        with torch.no_grad():
            for weight in self.parameters():
                if weight.ndim > 1:
                    weight.copy_(torch.randint(-256, 257, weight.shape, generator=generator) / 1024)

    def forward(self, input_ids: Tensor, head: bool = True) -> Tensor:
        x = input_ids if self.embedding is None else self.embedding(input_ids)
        for block in self.blocks.values():
            x = block(x)
        if self.head is None:
            return x
        return self.head(self.norm(x)) if head else self.norm(x)


def pipeline_part(seed: int, rank: int) -> Model:
    """The first or the second half of the model, under the whole model's parameter names."""
    model = Model(seed)
    del model.blocks[str(1 - rank)]
    if rank == 0:
        model.norm = model.head = None
    else:
        model.embedding = None
    return model


def draw(*shape: int) -> Tensor:
    """Uniform on [-1, 1]."""
    return torch.randint(-256, 257, shape) / 256


def initialize(model: nn.Module, seed: int) -> None:
    torch.manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(draw(*weight.shape) / 4)


def _generator(seed: int, step: int) -> torch.Generator:
    return torch.Generator().manual_seed(1000 * seed + step + 1)


def documents(seed: int, step: int) -> Tensor:
    """The documents of one update, as rows of tokens."""
    return torch.randint(VOCABULARY, (DOCUMENTS, LENGTH + 1), generator=_generator(seed, step))


def rollouts(seed: int, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """Groups of completions of one prompt: tokens, a mask of the completions' targets, advantages.

    The first completion of each group runs to the length limit, and the others end before it.
    """
    generator = _generator(seed, step)
    tokens = torch.randint(VOCABULARY, (DOCUMENTS, LENGTH + 1), generator=generator)
    tokens[:, : PROMPT + 1] = tokens[::GROUP, : PROMPT + 1].repeat_interleave(GROUP, dim=0)
    ends = torch.randint(PROMPT + 2, LENGTH, (DOCUMENTS, 1), generator=generator)
    ends[::GROUP] = LENGTH
    positions = torch.arange(LENGTH)
    rewards = torch.randint(65, (DOCUMENTS // GROUP, GROUP), generator=generator) / 16
    advantages = rewards - rewards.mean(dim=1, keepdim=True)
    return tokens, (positions >= PROMPT) & (positions < ends), advantages.view(DOCUMENTS, 1)


def share(rows: Tensor) -> Tensor:
    """This data-parallel rank's rows."""
    return rows.chunk(RANKS)[dist.get_rank()]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def loss(model: nn.Module, tokens: Tensor) -> Tensor:
    """The mean loss of predicting each next token."""
    return cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])


def log_probs(model: nn.Module, tokens: Tensor) -> Tensor:
    """The log-probability of each next token, as [document, position]."""
    return model(tokens[:, :-1]).log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1)


def balance_loss(router_logits: Tensor, chosen: Tensor) -> Tensor:
    """Penalizes an uneven load on the experts.

    It is a mean over documents, so cutting a batch into micro-batches does not change it.
    """
    load = chosen.sum(dim=1) / LENGTH
    return 0.1 * EXPERTS * (load * router_logits.softmax(-1).mean(dim=1)).sum(-1).mean()


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    """Unlike Adam, SGD lets a gradient's wrong scale show in the weights."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


class Muon(torch.optim.Optimizer):  # type: ignore[misc]
    """Muon for the matrices in the blocks, and SGD with momentum for the other parameters."""

    def __init__(self, model: Model) -> None:
        matrices = [weight for weight in model.blocks.parameters() if weight.ndim == 2]
        others = [weight for weight in model.parameters() if all(weight is not m for m in matrices)]
        groups = [{"params": matrices, "muon": True}, {"params": others, "muon": False}]
        super().__init__(groups, {"lr": 0.02, "momentum": 0.9})

    def advance_momentum(self, weight: Tensor, gradient: Tensor) -> Tensor:
        state = self.state[weight]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        return state["momentum_buffer"].mul_(self.defaults["momentum"]).add_(gradient)

    def matrix_update(self, weight: Tensor) -> Tensor:
        return orthogonalize(self.advance_momentum(weight, weight.grad))

    def step(self) -> None:
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if group["muon"]:
                        update = self.matrix_update(weight)
                    else:
                        update = self.advance_momentum(weight, weight.grad)
                    weight.sub_(update, alpha=group["lr"])


def train_plainly(
    seed: int, *, experts: bool = False, muon: bool = False, clip: bool = False
) -> None:
    """Next-token training in one process, with one backward pass for each update."""
    model = Model(seed, experts)
    optimizer = Muon(model) if muon else sgd(model)
    for step in range(UPDATES):
        loss(model, documents(seed, step)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()


def mesh() -> DeviceMesh:
    return init_device_mesh("cpu", (RANKS,))


def _rank_main(rank: int, store: str, train: Callable[[], None]) -> None:
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    train()
    dist.barrier()
    dist.destroy_process_group()


def _start(train: Callable[[], None], distributed: bool) -> None:
    if not distributed:
        train()
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        store = (Path(folder) / "store").as_uri()
        torch.multiprocessing.start_processes(
            _rank_main, (store, train), nprocs=RANKS, start_method="fork"
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the data")
    parser.add_argument("--broken", action="store_true", help="train with the bug")
    return parser


def main(
    plain: Callable[[int], None], fast: Callable[[int, bool], None], *, distributed: bool = False
) -> None:
    """Runs plain(seed) or fast(seed, broken), as the command line says."""
    parser = _parser()
    parser.add_argument("--plain", action="store_true", help="train the plain way, in one process")
    options = parser.parse_args()
    if options.plain and options.broken:
        parser.error("the plain way has no bug, so --plain does not go with --broken")
    if options.plain:
        plain(options.seed)
    else:
        _start(lambda: fast(options.seed, options.broken), distributed)


@dataclass(frozen=True)
class Run:
    """The command line of a script that saves and resumes."""

    seed: int
    broken: bool
    folder: Path
    resume: bool

    @property
    def steps(self) -> range:
        return range(SAVE_AFTER if self.resume else 0, UPDATES)


def main_with_resume(train: Callable[[Run], None], *, distributed: bool = False) -> None:
    parser = _parser()
    parser.add_argument("--folder", type=Path, required=True, help="where the checkpoint is")
    parser.add_argument("--resume", action="store_true", help="load it and train the rest")
    run = Run(**vars(parser.parse_args()))
    if not run.resume:
        run.folder.mkdir(parents=True, exist_ok=True)
    _start(lambda: train(run), distributed)
