"""Correct loops that use the less plain parts of PyTorch, alone and as their own base."""

import copy
import io
import random
from contextlib import nullcontext
from functools import partial
from threading import Thread

import numpy
import pytest
import torch
from forked import check_by_base, check_ranks
from small_loop import expect
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import twinstep


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def train(model, batches=None, penalty=lambda x, y: 0):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.01)
    for x in torch.randn(4, 16, 8) if batches is None else batches:
        y = model(x)
        ((y - 1).square().mean() + penalty(x, y)).backward()
        optimizer.step()
        optimizer.zero_grad()


def spectral_norm():
    train(nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), network()))


class MeasuresItsBody(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 32))
        self.append(nn.Linear(self(torch.zeros(8)).numel(), 5))


def a_constructor_that_calls_a_layer():
    train(MeasuresItsBody())


def lazy_modules(dry_run=True):
    model = nn.Sequential(nn.LazyLinear(8, bias=False), nn.LazyBatchNorm1d(), network())
    if dry_run:
        model(torch.randn(4, 8))
    train(model)


def loader_workers():
    data = TensorDataset(torch.randn(32, 8))
    loader = DataLoader(data, 16, shuffle=True, num_workers=1, multiprocessing_context="fork")
    train(network(), (x for _ in range(2) for (x,) in loader))


def loaded_and_copied_batches():
    offset, file = torch.randn(8), io.BytesIO()
    torch.save(torch.randn(16, 8), file)
    loaded = (torch.load(io.BytesIO(file.getvalue())) for _ in range(4))
    train(network(), (x + copy.deepcopy(offset) for x in loaded))


def a_gradient_penalty():
    def penalty(x, y):
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().mean()

    train(network(), (x.requires_grad_() for x in torch.randn(4, 16, 8)), penalty)


def a_trace_for_a_log():
    torch.jit.trace(model := network(), torch.randn(2, 8))
    train(model)


def torchscript(frozen=True):
    train(nn.Sequential(network(), torch.jit.script(network().requires_grad_(not frozen))))


def lbfgs():
    model, x = network(), torch.randn(16, 8)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.3, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := (model(x) - x).square().mean()).backward()
        return loss

    for _ in range(4):
        optimizer.step(closure)


def a_generators_pass_that_serves_two_updates():
    maker, critic = (nn.Sequential(network(), nn.BatchNorm1d(8), network()) for _ in range(2))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (critic, maker)]
    for noise in torch.randn(4, 16, 8):
        fake = maker(noise)
        for optimizer, x, label in zip(optimizers, (fake.detach(), fake), (0, 1), strict=True):
            optimizer.zero_grad()
            (critic(x) - label).square().mean().backward()
            optimizer.step()


class MomentumContrast(nn.Module):
    """Each pass moves the frozen key encoder, and the bank of keys."""

    def __init__(self):
        super().__init__()
        self.queries, self.keys = network(), network().requires_grad_(False)
        self.register_buffer("bank", torch.randn(32, 8))

    def forward(self, x):
        for key, query in zip(self.keys.parameters(), self.queries.parameters(), strict=True):
            key.data.lerp_(query.data, 0.001)
        keys = torch.cat([self.keys(x), self.bank])
        self.bank.copy_(keys[:32])
        return self.queries(x) @ keys.T


def momentum_contrast(seed=0):
    batches = torch.randn(4, 16, 8)
    with torch.random.fork_rng():
        torch.default_generator.manual_seed(seed)
        model = MomentumContrast()
    train(model, batches)


class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        self.member = network()

    def forward(self, x):
        return torch.vmap(self.member)(x)


def vmapped_layers():
    train(Ensemble())


def a_thread_that_draws_during_a_pass():
    def prepare_a_batch(*_):
        thread = Thread(target=lambda: batches.append(torch.randn(16, 8, generator=generator)))
        thread.start()
        thread.join()

    model, batches, generator = network(), [torch.randn(16, 8)], torch.Generator().manual_seed(1)
    model.register_forward_hook(prepare_a_batch)
    train(model, (batches[step] for step in range(4)))


def complex_weights():
    train(nn.Linear(8, 8, dtype=torch.cfloat), torch.randn(4, 16, 8, dtype=torch.cfloat))


def seeded(loop, *arguments):
    torch.manual_seed(0)
    loop(*arguments)


@pytest.mark.long
@pytest.mark.parametrize(
    "loop",
    [
        *(spectral_norm, a_constructor_that_calls_a_layer, lazy_modules, loader_workers),
        *(loaded_and_copied_batches, a_gradient_penalty, a_trace_for_a_log, torchscript, lbfgs),
        *(a_generators_pass_that_serves_two_updates, momentum_contrast),
        a_thread_that_draws_during_a_pass,
    ],
)
def test_a_script_agrees_with_itself(loop):
    expect(check_by_base(*[partial(seeded, loop)] * 2), "pass")


@pytest.mark.long
@pytest.mark.parametrize(
    "loop",
    [
        *(lazy_modules, partial(lazy_modules, False), a_trace_for_a_log, torchscript),
        momentum_contrast,
    ],
)
def test_a_script_passes_alone(loop):
    expect(check_ranks(partial(seeded, loop), 1), "pass")


@pytest.mark.long
@pytest.mark.parametrize(
    ("loop", "remedy"),
    [
        (partial(torchscript, False), "PYTORCH_JIT=0"),
        (vmapped_layers, "torch.vmap"),
        (complex_weights, "view_as_complex"),
        (partial(lazy_modules, False), "call its model once"),
    ],
)
def test_what_cannot_be_replayed_is_refused_with_a_remedy(loop, remedy):
    result = check_by_base(loop, loop)
    assert result["verdict"] == "error"
    assert remedy in result["reason"]


class HoldsState(nn.Sequential):
    def __init__(self):
        super().__init__(network())
        self.calls, self.array, self.nested = torch.zeros(()), numpy.zeros(1), {"sizes": []}
        self.generators = [torch.Generator(), random.Random(0), numpy.random.default_rng(0)]

    def forward(self, x):
        self.calls += 1
        self.array += 1
        self.nested["sizes"].append(len(x))
        first, *others = self.generators
        drawn = torch.rand((), generator=first) + sum(each.random() for each in others)
        return self[0](x + drawn + (self.calls + self.array[0] + len(self.nested["sizes"])) / 9)


@pytest.mark.mostly_long
@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("kind", [MomentumContrast, HoldsState])
def test_a_replay_leaves_the_state_that_a_pass_writes_to(kind, watch, trace):
    def trained(recording):
        torch.manual_seed(0)
        model = kind()
        optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], 0.01)
        with recording(model, optimizer):
            for x in torch.randn(4, 16, 8):
                model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    alone = trained(lambda *_: nullcontext())
    recorded = trained(lambda *both: twinstep.Recorder(*both, trace, watch=watch))
    torch.testing.assert_close(recorded, alone, rtol=0, atol=0)


@pytest.mark.long
def test_base_takes_the_state_that_heads_first_pass_found():
    head, base = (partial(seeded, momentum_contrast, seed) for seed in (0, 1))
    expect(check_by_base(head, base), "pass")
