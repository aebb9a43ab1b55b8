"""Draws seeded training loops, correct or with one planted fault, and says what verdict is due.

ci/measure/loops judges many.
"""

import math
import random
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import count, pairwise

from loop_losses import DRAWN_LOSSES, MIXUP_LOSSES, OBJECTIVES, POSITION_LOSSES
from loop_networks import BATCH_DRAWS, EXAMPLE_DRAWS, NETWORKS
from loop_optimizers import ADAMW_FAULTS, BY_HAND, BY_SIGN, PROPORTIONAL, UPDATES, WITHOUT_CLOSURE
from loop_training import REHEARSED_FAULTS, REHEARSED_GRADIENT_FAULTS, Training, rounds_away
from unattended import OPTIONS, check_function, check_sampled

FAMILIES = ("llama", "qwen3", "gpt2", "gpt_neox", "gemma2", "qwen3_moe")
MIXTURES_AND_HYBRIDS = ("qwen3_moe", "gpt_oss", "qwen3_next", "qwen3_5_text", "lfm2")
OPTIMIZERS = (
    *("adamw", "adamw", "fused", "adam", "sgd", "nesterov", "muon"),
    *("adafactor", "trainer-adafactor", "bitsandbytes", "torchao"),
)
ELEMENTWISE = ("adamw", "fused", "adam", "sgd", "nesterov", "bitsandbytes", "torchao")
FP32_RESOLUTION = 1e-3  # of an early gradient; a hundred times what the judge reaches
FAULTS = {
    "gradient": ("factor", "one-tensor", "undivided", "stale"),
    "update": ("length", "one-update", "uphill", "still"),
}
VARIED_FAULTS = {  # without "factor": a constant times the loss is legal
    "gradient": ("one-tensor", "undivided", "stale", "divided-twice", *REHEARSED_GRADIENT_FAULTS),
    "update": (*FAULTS["update"], *ADAMW_FAULTS, "not-copied-back"),
}


@dataclass(frozen=True)
class Loop:
    seed: int
    model: str
    precision: str
    optimizer: str
    micro_batches: int
    batching: str
    loss: str
    clipping: str
    habits: frozenset
    lr: float
    skip: int
    fault: str = ""
    size: float = 0  # that the fault is meant to have
    # Only `draw_varied` sets these.
    varied: bool = False
    draws: frozenset = frozenset()
    # A micro-batch gives its mean times its "share" of the step's terms, its mean over the "number"
    # of equal micro-batches, its sum over the step's "count" of terms, or its plain "sum".
    weighting: str = "share"
    factor: float = 1  # on the whole loss
    sampled: bool = False  # it is wider and longer, and is taken for a large one
    device: str = "cpu"


def draw(seed, index):
    """The corpus holds some of these by their seeds, so draw anything new last."""
    rng = random.Random(f"{seed}/{index}")
    habits = (
        "closure",
        "direct",
        "validation",
        "checkpoints",
        "dropout",
        "zeros",
        "late-division",
        "warm-up",
    )
    loop = Loop(
        seed=rng.randrange(2**31),
        model=rng.choice([*FAMILIES, "llama", "lora", "own", "own", "classifier"]),
        precision=rng.choice(["fp32", "fp32", "bf16", "bf16", "bf16-weights", "fp16"]),
        optimizer=rng.choice(OPTIMIZERS),
        micro_batches=rng.randint(1, 4),
        batching=rng.choice(["full", "right", "left", "packed"]),
        loss=rng.choice(["inside", "inside", "outside", "by-hand", "smoothed", "z-loss"]),
        clipping=rng.choice(["none", "none", "norm", "value", "groups", "own-norm", "own-value"]),
        habits=frozenset(each for each in habits if rng.random() < 0.25),
        lr=10 ** rng.uniform(-4, -1.7),
        skip=rng.choice([0, 0, 0, 2, 15, 120]),
    )
    if loop.precision == "fp16":  # a GradScaler takes no closure
        loop = replace(loop, habits=loop.habits - {"closure"})
    if loop.model in ("own", "classifier"):
        loop = replace(loop, batching="full", habits=loop.habits - {"checkpoints"})
    if loop.batching == "packed" and loop.model not in ("llama", "qwen3", "lora"):
        loop = replace(loop, batching="right")
    if loop.model == "qwen3_moe" and loop.precision == "fp16":  # no grouped product on a CPU
        loop = replace(loop, precision="bf16")
    return loop


def draw_varied(seed, index):
    """Also varies the loss, the optimizer and the random draws."""
    loop, rng = draw(seed, index), random.Random(f"{seed}/{index}/varied")
    loss = loop.loss if rng.random() < 0.25 else rng.choice(DRAWN_LOSSES)
    keeps_optimizer = rng.random() < 0.4
    optimizer = loop.optimizer if keeps_optimizer else rng.choice(list(UPDATES))
    for_tokens = loss not in ("mse", "l1", "huber", "bce", "masked")
    model = loop.model if for_tokens and rng.random() < 0.65 else rng.choice(NETWORKS)
    chances = {"own-activation": 0.25, "penalty": 0.12, "feedback": 0.15}
    chances["master"] = 0.15 * (not keeps_optimizer)
    habits = {habit for habit, chance in chances.items() if rng.random() < chance}
    draws = set(rng.sample([*EXAMPLE_DRAWS, *BATCH_DRAWS], rng.choice([0, 1, 1, 2])))
    draws |= {name for name in ("noise", "mixup") if rng.random() < 0.2}
    weighting = rng.choice([*("share", "count", "number") * 3, "sum"])
    factor = rng.choice([0.1, 0.7, 10]) if rng.random() < 0.1 else 1
    loop = replace(loop, varied=True, loss=loss, optimizer=optimizer, model=model, factor=factor)
    loop = replace(loop, habits=loop.habits | habits, draws=frozenset(draws), weighting=weighting)
    loop = reconcile(loop, rng)
    if loop.optimizer in PROPORTIONAL:
        terms = (500 if not for_tokens else 50) ** (loop.weighting == "sum")
        loop = replace(loop, lr=loop.lr / (4 * terms * max(factor, 1) * (1 + 30 * (loss == "vae"))))
    return loop


def reconcile(loop, rng):
    """Takes out of a varied loop what does not go with the rest, or would do nothing."""
    habits, draws, model = set(loop.habits), set(loop.draws), loop.model
    precision, batching, weighting = loop.precision, loop.batching, loop.weighting
    usual = loop.loss not in OBJECTIVES
    suits_any_model = usual or loop.loss in POSITION_LOSSES
    if model not in NETWORKS and (
        not suits_any_model or (model, loop.loss) == ("classifier", "ppo")
    ):
        model = rng.choice(NETWORKS)
    if model in NETWORKS:
        habits -= {"checkpoints", "dropout"}
        batching = "right" if batching != "full" and suits_any_model else "full"
    else:
        habits -= {"own-activation"}
        habits |= {"dropout"} if "dropout" in draws else set()
        draws &= {"classifier": {"noise", "mixup"}, "own": set()}.get(model, {"noise"})
    if model in ("mlp", "conv"):
        draws -= {"built-in-dropout"}
    if "layer-drop" in draws:
        draws -= {"python-layer-drop"}
    if loop.loss not in MIXUP_LOSSES:
        draws -= {"mixup"}
    if loop.loss not in POSITION_LOSSES:
        habits -= {"feedback"}
    if "mixup" in draws:
        batching = "full"
    if loop.loss == "masked":
        batching, weighting = "right", "count"
    if (loop.loss, weighting) == ("class-weighted", "number") or (usual and weighting == "count"):
        weighting = "share"
    if "master" in habits:
        precision = "bf16-weights"
    if loop.optimizer in BY_HAND and precision == "fp16":  # a GradScaler needs an Optimizer
        precision = "bf16"
    if loop.optimizer == "centered-rmsprop" and precision == "bf16-weights":
        habits |= {"master"}  # in bf16 its variance rounds below zero
    if loop.optimizer in WITHOUT_CLOSURE or precision == "fp16" or "master" in habits:
        habits -= {"closure"}
    loop = replace(loop, model=model, precision=precision, batching=batching, weighting=weighting)
    return replace(loop, habits=frozenset(habits), draws=frozenset(draws))


def plant(loop, fault, size):
    """Also gives the loop what the fault needs, such as a second micro-batch."""
    loop = replace(loop, fault=fault, size=size)
    if fault in ("undivided", "divided-twice", "mean-of-means", "lost-micro-batch"):
        loop = replace(loop, micro_batches=max(loop.micro_batches, 2))
    if not loop.varied:
        return loop
    rng = random.Random(f"{loop.seed}/plant")
    network = loop.model if loop.model in NETWORKS else rng.choice(NETWORKS)
    changes = {}
    if fault in ("undivided", "divided-twice") and loop.clipping in ("norm", "groups", "own-norm"):
        changes = {"clipping": "none"}  # which would undo a factor
    elif fault == "mean-of-means" and loop.weighting == "number":
        changes = {"weighting": "share"}
    elif fault == "activation-backward":
        changes = {"model": network, "habits": loop.habits | {"own-activation"}}
    elif fault == "dropout-backward":
        changes = {"model": network, "draws": loop.draws | {"own-dropout"}}
    elif fault == "loss-backward":
        changes = {"loss": "fused"}
    elif fault == "clipped-before-unscaling":
        clipping = "norm" if loop.clipping == "none" else loop.clipping
        changes = {"precision": "fp16", "clipping": clipping}
    elif fault in ADAMW_FAULTS:
        changes = {"optimizer": "own-adamw"}
    elif fault == "not-copied-back":
        changes = {"habits": loop.habits | {"master"}}
    return reconcile(replace(loop, **changes), rng)


def is_a_fault(loop):
    """Whether what is planted in a varied loop makes it wrong, and not just another legal loop."""
    if loop.fault in ("undivided", "divided-twice"):
        # Beside a constant of the loop's own choice, it is only another constant.
        return loop.weighting != "sum" and loop.factor == 1 and loop.optimizer not in BY_SIGN
    if loop.fault == "one-tensor":
        return loop.optimizer not in BY_HAND | BY_SIGN
    if loop.fault in ("length", "one-update", "still"):  # by hand, the update is what is written
        return loop.optimizer not in BY_HAND
    if loop.fault == "ignored-decay":  # a decay of bf16 weights rounds away
        return loop.precision != "bf16-weights" or "master" in loop.habits
    if loop.fault == "clipped-before-unscaling":
        possible = loop.precision == "fp16" and loop.model != "qwen3_moe"
        return possible and loop.optimizer not in BY_SIGN
    return loop.fault != "mean-of-means" or loop.weighting != "sum"


def with_a_fault(loop):
    rng = random.Random(loop.seed)
    faults = VARIED_FAULTS if loop.varied else FAULTS
    while True:
        fault = rng.choice([each for kinds in faults.values() for each in kinds])
        faulty = plant(loop, fault, 10 ** rng.uniform(-5, 0))
        if not loop.varied or is_a_fault(faulty):
            return faulty


def draw_sampled(seed, index, faulty):
    """A varied loop that has nothing in it which is known to need a whole check."""
    for attempt in count():
        loop = draw_varied(seed, f"{index}/{attempt}")
        loop = with_a_fault(loop) if faulty else loop
        if (
            loop.model in (*FAMILIES[:-1], "lora")
            and loop.optimizer in ELEMENTWISE
            and not loop.habits & {"master", "penalty", "feedback"}
            and "noise" not in loop.draws
            and loop.loss != "ppo"  # which has a second model
        ):
            rng = random.Random(f"{loop.seed}/kind")
            if rng.random() < 0.5 and loop.batching != "packed" and loop.precision != "fp16":
                loop = replace(loop, model=rng.choice(MIXTURES_AND_HYBRIDS))
            return replace(loop, sampled=True)


def on_gpu(loop):
    """PyTorch's fused AdamW stands in for an optimizer whose package the GPU's machine lacks."""
    lacks = loop.optimizer in ("bitsandbytes", "torchao") and not find_spec(loop.optimizer)
    return replace(loop, device="cuda", optimizer="fused" if lacks else loop.optimizer)


def stage_of(fault):
    return "update" if fault in VARIED_FAULTS["update"] else "gradient"


def update_rounds_away(loop):
    training = Training(loop, OPTIONS["steps"], rehearsal=True)
    training()
    return rounds_away(training.moves)


def norm_stands_still(loop):
    """Whether a norm of 16 bits could be the same from each recorded step to the next."""
    if loop.precision != "bf16-weights":
        return False
    training = Training(loop, OPTIONS["steps"], rehearsal=True)
    training()
    return all(  # two roundings of 2^-8 in each of two steps
        any(math.isclose(*norms, rel_tol=2**-6) for norms in zip(*steps, strict=True))
        for steps in pairwise(training.norms)
    )


def may_be_undecided(loop):
    """The stages that the loop's habits can keep from a decision. All others are due one."""
    stages = set()
    if loop.precision != "fp32" and loop.skip >= 15:  # data learnt by heart leaves mostly rounding
        stages.add("gradient")
    if (loop.device, loop.model) == ("cuda", "lstm") and "built-in-dropout" in loop.draws:
        stages.add("gradient")  # cuDNN draws it out of sight
    if update_rounds_away(loop):
        stages.add("update")
    if loop.optimizer == "rprop" and loop.skip > 15:
        stages.add("update")  # it multiplies two gradients, which underflows once data is learnt
    if loop.optimizer == "muon" and loop.micro_batches == 1:  # it blows up a low rank's noise
        stages.add("update")
    return stages


def _bar(result):
    """A sampled step's resolution is its coarsest link's. Where a link's gradient cancels, as at a
    fast-decaying gate, correct fp32 code itself errs by much, and no judge could be sharper."""
    steps = result["steps"] if "sampled" in result else ()
    links = (each for step in steps for each in step["comparisons"] if "module" in each)
    return max([FP32_RESOLUTION, *(10 * e["error"] / e["size"] for e in links if e["size"])])


def known_limit(loop, result, error):
    """Why this planted fault need not fail, by docs/reference/support.md. It is still a miss."""
    fault, verdict, by_hand = loop.fault, result["verdict"], loop.optimizer in BY_HAND
    if verdict == "error":
        unmoved = fault == "not-copied-back" and by_hand and result["reason"] == "no step"
        return "nothing shows a step" if unmoved else ""
    if verdict == "incomplete":
        # The fault follows a norm, and under layer drop it strikes other tensors in turn.
        varies = loop.clipping == "own-norm" or loop.draws & {"layer-drop", "python-layer-drop"}
        is_open = fault == "one-tensor" and bool(varies or norm_stands_still(loop))
        return "a factor that is not seen to be constant" * is_open
    if fault in ("uphill", "divided-twice") and by_hand:
        return "an update by hand is taken as written"
    halves = loop.loss == "contrastive" and loop.micro_batches == 2
    if fault in ("undivided", "divided-twice") and (halves or loop.loss == "teacher"):
        return "the loss has constants of its own"
    weighs_more = loop.weighting == "sum" or loop.factor > 1 or loop.loss == "teacher"
    if fault == "lost-micro-batch" and weighs_more:
        warned = any(each["cause"] == "micro-batch-lost" for each in result["warnings"])
        return "the weights cannot show it, so it is a warning" if warned else ""
    if fault in ADAMW_FAULTS and error / 10 < (result["resolution"]["update"] or 0) < error:
        return "so near a miss may be another algorithm"
    return ""


def why_wrong(loop, result, error=0):
    """Empty if the verdict is right. `error` is the planted fault's real size."""
    if result["verdict"] == "fail":
        return "" if loop.fault else "false alarm"
    if result["verdict"] == "unsampled":
        return ""
    if known_limit(loop, result, error):
        return ""
    if result["verdict"] not in ("pass", "incomplete"):
        return "no verdict"
    resolution = result["resolution"]
    coarse = {stage for stage in FAULTS if resolution[stage] is None or resolution[stage] > 0.5}
    excused = may_be_undecided(loop) if coarse or result["verdict"] == "incomplete" else set()
    if coarse - excused or (result["verdict"] == "incomplete" and not excused):
        return "undecided"
    if result["verdict"] == "incomplete":
        return ""
    # On a GPU, cuDNN's convolutions and recurrent layers compute in TF32 by default.
    is_fp32 = loop.precision == "fp32" and "tf32" not in result.get("setup", "")
    if is_fp32 and loop.skip < 15 and resolution["gradient"] > _bar(result):
        return "too coarse"
    return "pass above its resolution" if error > resolution[stage_of(loop.fault)] else ""


def check_loop(loop):
    """The result, and the planted fault's real size."""
    training = Training(loop)
    turns = 2 if loop.loss == "gan" else 1  # each is an update
    result = (check_sampled if loop.sampled else check_function)(
        training, skip=loop.skip * turns, may_go_on=True
    )
    if loop.sampled and result["verdict"] == "pass" and "sampled" not in result:
        result = {"verdict": "unsampled", "reason": result["notices"]}
    if loop.fault in REHEARSED_FAULTS:
        training = Training(loop, OPTIONS["steps"], rehearsal=True)
        training()
    return result, max(training.errors, default=0)


def judge(loop):
    """The result, and why it is wrong, if it is."""
    result, error = check_loop(loop)
    return result, why_wrong(loop, result, error)
