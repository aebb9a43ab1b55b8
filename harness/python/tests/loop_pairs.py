"""Seeded pairs of training loops: a plain one, and a faster way to the same, perhaps with a fault.

As a program, `loop_pairs.py SEED COUNT [INDEX]...` counts the verdicts of `check --base` on varied
pairs.
"""

import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from forked import check_by_base, check_by_base_thoroughly
from loop_losses import DRAWN_LOSSES, MIXUP_LOSSES, POSITION_LOSSES
from loop_networks import BATCH_DRAWS, EXAMPLE_DRAWS, NETWORKS
from loop_optimizers import ADAMW_FAULTS, BY_HAND, BY_SIGN, PROPORTIONAL, UPDATES
from loop_training import rounds_away
from pair_training import MODELS, OPTIMIZERS, train
from unattended import OPTIONS, describe

LOSSES = ("cross-entropy", "policy", "preference", "distillation")
PRECISIONS = ("fp32", "autocast", "bf16", "fp16")
FAULTS = {
    "not-divided": "gradient",
    "one-tensor": "gradient",
    "stale-batch": "data",
    "rate": "update",
    "left-out": "update",
}
VARIED_FAULTS = (
    *FAULTS,
    *("mean-of-means", "divided-twice", "lost-micro-batch", "clipped-before-unscaling"),
    *("activation-backward", "loss-backward", "dropout-backward"),
    *(*ADAMW_FAULTS, "not-copied-back"),
)
HEADS_HABITS = {"own-activation", "feedback", "master"}


@dataclass(frozen=True)
class Loop:
    seed: int = 0
    model: str = "transformer"
    loss: str = "cross-entropy"
    optimizer: str = "adamw"
    clip: str = ""  # "torch", "own", or not at all
    max_norm: float = 0.1
    # How head differs.
    fast: bool = False
    micro_batches: int = 1
    divides_later: bool = False
    precision: str = "fp32"
    fault: str = ""
    # Only `draw_varied` sets these. They mean what they do in random_loops.py.
    lr: float = 0.01
    habits: frozenset = frozenset()
    draws: frozenset = frozenset()
    weighting: str = "count"
    factor: float = 1

    def plain(self, **changes):
        return replace(
            self,
            fast=False,
            micro_batches=1,
            divides_later=False,
            precision="fp32",
            fault="",
            **changes,
        )


def check_pair(head, base=None, **given):
    return check_by_base(partial(train, head), partial(train, base or head.plain()), **given)


def check_pair_thoroughly(head, base):
    return check_by_base_thoroughly(partial(train, head), partial(train, base))


def random_pair(draw, faulty):
    """The corpus holds some of these by their seeds, so draw anything new last."""
    clips = draw.random() < 0.5
    head = Loop(
        seed=draw.randrange(2**31),
        model=draw.choice(list(MODELS)),
        loss=draw.choice(LOSSES),
        optimizer=draw.choice(list(OPTIMIZERS)),
        clip=draw.choice(("torch", "own")) * clips,
        fast=True,
        micro_batches=draw.choice((2, 4)),
        divides_later=draw.random() < 0.3,
        precision=draw.choice(PRECISIONS),
        fault=draw.choice(list(FAULTS)) * faulty,
    )
    return head, head.plain(clip=draw.choice(("torch", "own")) * clips)


def draw_varied(seed, index, faulty):
    """Head and base. Also varies the loss, the optimizer and the random draws."""
    rng = random.Random(f"{seed}/{index}")
    head, base = random_pair(rng, faulty=False)
    loss = head.loss if rng.random() < 0.25 else rng.choice(DRAWN_LOSSES)
    keeps_optimizer = rng.random() < 0.4
    optimizer = head.optimizer if keeps_optimizer else rng.choice(list(UPDATES))
    model = head.model if rng.random() < 0.45 else rng.choice(NETWORKS)
    chances = {"own-activation": 0.3, "penalty": 0.12, "feedback": 0.15, "padding": 0.5}
    chances |= {"uneven": 0.3, "alike": 0.15, "master": 0.15 * (not keeps_optimizer)}
    habits = frozenset(habit for habit, chance in chances.items() if rng.random() < chance)
    draws = set(rng.sample([*EXAMPLE_DRAWS, *BATCH_DRAWS], rng.choice([0, 1, 1, 2])))
    draws |= {name for name in ("noise", "mixup") if rng.random() < 0.2}
    head = replace(head, loss=loss, optimizer=optimizer, model=model, habits=habits)
    head = replace(
        head,
        draws=frozenset(draws),
        weighting=rng.choice([*("share", "count", "number") * 3, "sum"]),
        factor=rng.choice([0.1, 0.7, 10]) if rng.random() < 0.1 else 1,
    )
    head = correct = reconcile(head, rng)
    while faulty and not (head.fault and is_a_fault(head)):
        head = plant(correct, rng.choice(VARIED_FAULTS), rng)
    if head.optimizer in PROPORTIONAL:
        size = 1000 ** (head.weighting == "sum") * max(head.factor, 1) * 100 ** (head.loss == "vae")
        head = replace(head, lr=head.lr / size)
    return head, base_of(head, (base.clip or head.clip) if head.clip else "")


def reconcile(head, rng):
    """Takes out of a varied head what does not go with the rest, or would do nothing."""
    habits, draws, model = set(head.habits), set(head.draws), head.model
    precision, weighting = head.precision, head.weighting
    if model in MODELS and head.loss not in {*LOSSES, *POSITION_LOSSES} - {"ppo"}:
        model = rng.choice(NETWORKS)
    if model in MODELS:
        habits -= {"own-activation"}
        draws &= set() if model == "transformer" else {"noise", "mixup"}
    if model in ("mlp", "conv"):
        draws -= {"built-in-dropout"}
    if "layer-drop" in draws:
        draws -= {"python-layer-drop"}
    if head.loss not in MIXUP_LOSSES:
        draws -= {"mixup"}
    if head.loss not in POSITION_LOSSES:
        habits -= {"feedback", "padding"}
    if "mixup" in draws:
        habits -= {"padding"}
    if head.loss == "masked":
        habits |= {"padding"}
    if head.loss == "contrastive" or draws & {*BATCH_DRAWS, "mixup"}:
        habits |= {"alike"}  # base splits the batch as head does
    if weighting == "number" and (habits & {"padding", "uneven"} or head.loss == "class-weighted"):
        weighting = "share"
    if "master" in habits:
        precision = "bf16"
    if head.optimizer in BY_HAND and precision == "fp16":  # a GradScaler needs an Optimizer
        precision = "autocast"
    if head.optimizer == "centered-rmsprop" and precision == "bf16":
        habits |= {"master"}  # in bf16 its variance rounds below zero
    parts = min(head.micro_batches, 3) if "uneven" in habits else head.micro_batches
    head = replace(head, model=model, precision=precision, weighting=weighting, micro_batches=parts)
    return replace(head, habits=frozenset(habits), draws=frozenset(draws))


def plant(head, fault, rng):
    """Also gives a varied head what the fault needs."""
    network = head.model if head.model in NETWORKS else rng.choice(NETWORKS)
    changes = {
        "not-divided": {"clip": ""},  # which would undo a factor
        "divided-twice": {"clip": ""},
        "mean-of-means": {"habits": head.habits | {"uneven"}},
        "activation-backward": {"model": network, "habits": head.habits | {"own-activation"}},
        "dropout-backward": {"model": network, "draws": head.draws | {"own-dropout"}},
        "loss-backward": {"loss": "fused"},
        "clipped-before-unscaling": {"precision": "fp16", "clip": head.clip or "torch"},
        "not-copied-back": {"habits": head.habits | {"master"}},
        **{each: {"optimizer": "own-adamw"} for each in ADAMW_FAULTS},
    }
    return reconcile(replace(head, fault=fault, **changes.get(fault, {})), rng)


def is_a_fault(head):
    """Whether what is planted makes a varied head train otherwise than its base."""
    scales = ("not-divided", "divided-twice", "one-tensor", "clipped-before-unscaling")
    if head.fault in scales and head.optimizer in BY_SIGN:
        return False
    if head.fault in ("not-divided", "divided-twice", "mean-of-means"):
        return head.weighting != "sum"
    if head.fault == "ignored-decay":  # a decay of bf16 weights rounds away
        return head.precision != "bf16" or "master" in head.habits
    if head.fault == "left-out":  # the last bias cancels in a difference of rewards
        return head.loss != "reward"
    return head.fault != "clipped-before-unscaling" or head.precision == "fp16"


def base_of(head, clip):
    """PyTorch's own parts take the place of head's hand-written ones."""
    stock = {"own-adamw": "stock-adamw", "hand-momentum": "stock-momentum"}
    return replace(
        head.plain(clip=clip),
        loss="plain-smoothed" if head.loss == "fused" else head.loss,
        optimizer=stock.get(head.optimizer, head.optimizer),
        micro_batches=head.micro_batches if "alike" in head.habits else 1,
        habits=head.habits - HEADS_HABITS,
        weighting="sum" if head.weighting == "sum" else "share",
    )


def may_be_undecided(head):
    """The stages that a correct head's habits can keep from a decision. All others are due one."""
    stages, moves = set(), []
    train(head, OPTIONS["steps"], moves)
    if rounds_away(moves):
        stages.add("update")
    if head.optimizer in BY_HAND and head.divides_later:
        stages.add("gradient")  # the division may as well be a part of the update
    if head.loss == "ppo" and head.precision != "fp32":
        stages.add("gradient")  # one of its 72 ratios may round across the bound of its clipping
    return stages


def is_due(head, result):
    """Whether the verdict is right."""
    if result["verdict"] == "incomplete" and not head.fault:
        undecided = {"gradient", "update"}.intersection(result["not_checked"])
        return bool(undecided) and undecided <= may_be_undecided(head)
    if result["verdict"] == "error":  # no weight of the model ever moves
        unmoved = head.fault == "not-copied-back" and head.optimizer in BY_HAND
        return unmoved and result["reason"] == "no step"
    return result["verdict"] == ("fail" if head.fault else "pass")


def measure(seed, count, *only):
    tally, by_fault, wrong, indices = Counter(), Counter(), 0, only or range(count)
    pairs = [draw_varied(seed, index, faulty=index % 4 == 3) for index in indices]

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda pair: check_pair_thoroughly(*pair), pairs)
        for index, (head, base), result in zip(indices, pairs, results, strict=True):
            tally["faulty" if head.fault else "correct", head.precision, result["verdict"]] += 1
            if head.fault:
                by_fault[head.fault, result["verdict"]] += 1
            due = is_due(head, result)
            wrong += not due
            if not due or result["verdict"] == "incomplete":
                label = "note" if due else "WRONG"
                print(label, index, describe(result), head, f"base clips: {base.clip}", flush=True)
    for key, number in [*sorted(by_fault.items()), *sorted(tally.items())]:
        print(*key, number)
    print(wrong, "wrong")
    return wrong > 0


if __name__ == "__main__":
    import loop_pairs  # so that the loops can be pickled

    sys.exit(loop_pairs.measure(sys.argv[1], *map(int, sys.argv[2:])))
