"""Losses that Twinstep has no formula for: each term must weigh the same in every micro-batch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from forked import check_ranks
from small_loop import adamw, expect
from torch import nn
from torch.nn import functional
from unattended import check_function

EVEN, UNEVEN = (4, 4, 4), (2, 6, 4)


def network(outputs=5):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, outputs))


def check_split(loss, rows=EVEN, weigh=lambda n, rows: n / sum(rows), after=None, given=None):
    """`loss(model, x, y)` is a mean, and `weigh` gives each micro-batch's factor."""

    def train():
        torch.manual_seed(0)
        model = network()
        optimizer = adamw(model.parameters())
        for _ in range(3):
            for n in rows:
                noise = torch.randn(n, 5)
                (loss(model, torch.randn(n, 6), noise) * weigh(n, rows)).backward()
            for each in model.parameters() if after else ():
                after(each.grad)
            optimizer.step()
            optimizer.zero_grad()

    return check_function(train, **(given or {}))


def mse(model, x, y):
    return functional.mse_loss(model(x), y)


def masked(model, x, y):
    live = torch.arange(5) <= torch.arange(len(x))[:, None]
    return ((model(x) - y).square() * live).sum() / live.sum()


class FusedSquares(torch.autograd.Function):
    slope = 2

    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x - y)
        loss = (x - y).square().mean()
        x.data.fill_(7)  # as a kernel keeps its gradient in its input's memory
        return loss

    @staticmethod
    def backward(ctx, d):
        (difference,) = ctx.saved_tensors
        return d * FusedSquares.slope * difference / difference.numel(), None


LOSSES = {
    "two terms": lambda m, x, y: (out := m(x)).sub(y).abs().mean() + 0.1 * out.square().mean(),
    "squares": mse,
    "binary": lambda m, x, y: functional.binary_cross_entropy_with_logits(m(x), y.sigmoid()),
    "divergence": lambda m, x, y: functional.kl_div(
        m(x).log_softmax(-1), y.softmax(-1), reduction="batchmean"
    ),
    "penalty on weights": lambda m, x, y: mse(m, x, y) + 1e-2 * m[0].weight.square().sum(),
    "fused": lambda m, x, y: FusedSquares.apply(m(x), y),
}


def cause_of(result):
    return expect(result, "fail")["first_divergence"]["cause"]


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", LOSSES)
def test_it_is_decided_and_fails_if_its_split_shows(name):
    check = partial(check_split, LOSSES[name])
    result = expect(check(UNEVEN), "pass")
    assert result["oracle"]["objective"] == "own"
    assert result["resolution"]["gradient"] < 1e-4
    assert cause_of(check(UNEVEN, lambda n, rows: 1 / len(rows))) == "mean-of-means"
    assert cause_of(check(EVEN, lambda n, rows: 1)) == "not-divided"
    assert cause_of(check(EVEN, after=lambda g: g.div_(3))) == "divided-twice"


@pytest.mark.mostly_long
@pytest.mark.parametrize("first_divisor", [1, 2])
def test_a_halved_term_is_no_division_by_two_micro_batches(first_divisor):
    def loss(model, x, y):
        out = model(x)
        return (out - y).abs().mean() / first_divisor + out.square().mean() / 2

    expect(check_split(loss, (4, 4), lambda n, rows: 1, after=lambda g: g.div_(2)), "pass")


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        ({"loss": masked, "rows": UNEVEN}, "mean-of-means"),
        ({"loss": masked, "weigh": lambda n, rows: 1}, "not-divided"),
        ({"loss": mse, "rows": UNEVEN, "weigh": lambda n, rows: n**0.5}, "unequal-weights"),
        ({"loss": mse, "after": lambda g: g.mul_(1.3)}, "scaled-after-backward"),
        ({"loss": mse, "after": lambda g: g.neg_()}, "scaled-after-backward"),
        ({"loss": lambda *given: mse(*given).sqrt(), "weigh": lambda n, rows: 1}, "not-divided"),
    ],
)
def test_a_fault_has_its_cause(loop, cause):
    assert cause_of(check_split(**loop)) == cause


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    "loop",
    [
        {"loss": mse, "rows": UNEVEN, "weigh": lambda n, rows: n, "after": lambda g: g.div_(12)},
        {"loss": mse, "weigh": lambda n, rows: 0.5 / 3},
        {"loss": lambda *given: 3 * mse(*given)},  # as distillation's T squared may be
        {"loss": lambda m, x, y: (m(x) - y).square().sum(), "rows": UNEVEN, "weigh": lambda *_: 1},
        {"loss": lambda *given: mse(*given).sqrt(), "rows": UNEVEN},
        {"loss": lambda m, x, y: mse(m, x, y) * float(y[0, 0]), "rows": (1, 1, 1)},  # a reward
        {"loss": lambda m, x, y: sum(map(partial(mse, m), x, y)) / len(x), "rows": UNEVEN},
        {"loss": mse, "after": lambda g: g.sub_(g.mean())},
    ],
)
def test_what_a_loss_may_mean_passes(loop):
    expect(check_split(**loop), "pass")


def test_a_fused_loss_with_a_wrong_backward_fails(monkeypatch):
    monkeypatch.setattr(FusedSquares, "slope", 2.1)
    assert cause_of(check_split(LOSSES["fused"])) == "wrong-derivative"


@pytest.mark.long
def test_a_part_that_is_required_may_not_be_taken_as_written(tmp_path):
    required = {"require": ["gradient", "update", "objective"]}
    expect(check_split(mse, given=required), "incomplete", "--loss or --base")
    file = tmp_path / "mine.py"
    file.write_text("def squares(*, outputs, noise):\n    return (outputs - noise).square()\n")
    given = required | {"loss": f"{file}:squares"}
    assert expect(check_split(mse, UNEVEN, given=given), "pass")["oracle"]["objective"] == "base"
    expect(check_split(lambda m, x, y: functional.huber_loss(m(x), y), given=given), "fail")


class GivenCode(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, criterion, slope):
        ctx.gradient = slope * (x - y) / x.numel()
        return criterion(x, y)

    @staticmethod
    def backward(ctx, d):
        return d * ctx.gradient, None, None, None


@pytest.mark.mostly_long
@pytest.mark.parametrize("criterion", [nn.MSELoss(), functional.mse_loss])
def test_a_function_that_is_given_code_is_still_held_to_its_derivative(criterion):
    def loss(slope, model, x, y):
        return GivenCode.apply(model(x), y, criterion, slope)

    assert cause_of(check_split(partial(loss, 1.9))) == "wrong-derivative"
    expect(check_split(partial(loss, 2)), "pass")


class Checkpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, run, x):
        ctx.run, ctx.x = run, x.detach().requires_grad_()
        return run(x)

    @staticmethod
    def backward(ctx, d):
        with torch.enable_grad():
            ctx.run(ctx.x).backward(d)
        return None, ctx.x.grad


class Checkpointed(nn.Sequential):
    def forward(self, x):
        x = Checkpoint.apply(self[1], self[0](x))
        return Checkpoint.apply(lambda h: h @ self[2].weight.T + self[2].bias, x.tanh())


@pytest.mark.long
def test_a_checkpoint_of_ones_own_is_left_to_autograd():
    def train(seen):
        torch.manual_seed(0)
        model = Checkpointed(nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 5))
        optimizer = adamw(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            mse(model, torch.randn(4, 6), torch.randn(4, 5)).backward()
            optimizer.step()
            seen += [each.grad.sum().item() for each in model.parameters()]

    train(alone := [])
    expect(check_function(partial(train, checked := [])), "pass")
    assert checked == alone[:12]  # the check ends within the third step


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, own, reduces):
        ctx.reduces, parts = reduces, [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(parts, own)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, d):
        d = d.clone()
        if ctx.reduces:
            dist.all_reduce(d)
        return d.chunk(2)[dist.get_rank()], None


def across_ranks(reduces, shared=False):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = adamw(model.parameters())
    for x in torch.randn(3, 2, 4, 6):
        own = model(x[dist.get_rank()])
        every = Gather.apply(own, reduces)
        ((every if shared else own) @ every.T).logsumexp(-1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def summed_over_ranks(divides):
    torch.manual_seed(0)
    model = network()
    optimizer = adamw(model.parameters())
    for x in torch.randn(3, 2, 4, 6):
        model(x[dist.get_rank()]).square().mean().backward()
        for each in model.parameters():
            dist.all_reduce(each.grad)
            each.grad /= 2 if divides else 1
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.long
def test_a_loss_across_ranks():
    expect(check_ranks(partial(across_ranks, True), 2), "pass")
    expect(check_ranks(partial(across_ranks, False), 2), "fail", "Gather")
    expect(check_ranks(partial(across_ranks, False, shared=True), 2), "pass")
    expect(check_ranks(partial(summed_over_ranks, True), 2), "pass")
    assert cause_of(check_ranks(partial(summed_over_ranks, False), 2)) == "not-divided"


@pytest.mark.mostly_long
@pytest.mark.parametrize("loses", [True, False])
def test_a_lost_micro_batch_that_calls_the_model_twice_fails(loses):
    def train():
        model = network(1)
        optimizer = adamw(model.parameters())
        for _ in range(3):
            for number, pair in enumerate(torch.randn(3, 2, 4, 6)):
                if number <= loses:
                    optimizer.zero_grad()
                better, worse = map(model, pair)
                (-functional.logsigmoid(better - worse).mean() / 3).backward()
            optimizer.step()

    found = check_function(train)["first_divergence"]
    assert (found and found["cause"]) == ("micro-batch-lost" if loses else None)


@pytest.mark.mostly_long
@pytest.mark.parametrize("loss", [functional.mse_loss, functional.cross_entropy])
def test_a_pass_for_the_gradient_of_its_input_is_no_lost_micro_batch(loss):
    def train():
        def backward(x):
            optimizer.zero_grad()
            (0.5 * loss(model(x), y if loss is functional.mse_loss else y.argmax(1))).backward()

        model = network()
        optimizer = adamw(model.parameters())
        for _ in range(3):
            x, y = torch.randn(4, 6, requires_grad=True), torch.randn(4, 5)
            backward(x)
            backward(x.detach() + 0.1 * x.grad.sign())
            optimizer.step()

    expect(check_function(train), "pass")


@pytest.mark.long
def test_a_sum_of_means_over_unequal_counts_is_told_both_faults():
    result = check_split(mse, UNEVEN, weigh=lambda *_: 1)
    expect(result, "fail", "does not divide by their number, which is a fault of its own")


@pytest.mark.long
def test_a_nanmean_is_a_mean_though_its_count_is_the_number_of_micro_batches():
    def loss(model, x, y):
        return (model(x) - y).square().sum(1).nanmean()

    expect(check_split(loss, (3, 3, 3)), "pass")
    expect(check_split(loss, (3, 3, 3), weigh=lambda *_: 1), "fail", "not divided")


class SmoothedKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, y):
        soft = 0.9 * functional.one_hot(y, 5) + 0.02
        ctx.save_for_backward((logits.softmax(-1) - soft) / len(y))
        return functional.cross_entropy(logits, y, label_smoothing=0.1)

    @staticmethod
    def backward(ctx, d):
        return d * ctx.saved_tensors[0], None


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    "loss",
    [
        SmoothedKernel.apply,
        lambda logits, y: functional.cross_entropy(logits / 0.7, y),
        lambda logits, y: (
            -((0.9 * functional.one_hot(y, 5) + 0.02) * logits.log_softmax(-1)).sum(1).mean()
        ),
    ],
)
def test_a_loss_that_has_the_value_of_cross_entropy_by_chance_is_not_taken_for_it(loss):
    def train():
        model = nn.Linear(6, 5)
        for each in model.parameters():  # all logits are equal, so each loss is log(5)
            nn.init.zeros_(each)
        optimizer = adamw(model.parameters())
        loss(model(torch.randn(8, 6)), torch.arange(8) % 5).backward()
        optimizer.step()

    expect(check_function(train), "pass")


def test_other_targets_that_have_the_value_by_chance_are_not_taken_for_the_right_ones():
    class Blank(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.zeros(9, 9), freeze=False)

        def forward(self, ids, targets):
            return self.table(ids)

    def train():
        model, (ids, targets) = Blank(), torch.randint(9, (2, 3, 7))
        optimizer = adamw(model.parameters())
        functional.cross_entropy(model(ids, targets).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()

    assert expect(check_function(train), "pass")["oracle"]["objective"] == "reference"
