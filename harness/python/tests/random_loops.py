"""Seeded training loops, correct or with one planted fault. ci/measure/loops judges many."""

import math
import random
from dataclasses import dataclass, replace

import peft
import torch
import transformers
from own_models import SmallGPT, classifier
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from unattended import check_function

VOCABULARY = 61
FAMILIES = ("llama", "qwen3", "gpt2", "gpt_neox", "gemma2", "qwen3_moe")
OPTIMIZERS = (
    *("adamw", "adamw", "fused", "adam", "sgd", "nesterov", "muon"),
    *("adafactor", "trainer-adafactor", "bitsandbytes", "torchao"),
)
VALUE_LIMIT = 0.01  # of the gradient, where a loop clips by value
FP32_RESOLUTION = 1e-3  # of an early gradient; a hundred times what the judge reaches
FAULTS = {
    "gradient": ("factor", "one-tensor", "undivided", "stale"),
    "update": ("length", "one-update", "uphill", "still"),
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


def plant(loop, fault, size):
    micro_batches = max(loop.micro_batches, 2 if fault == "undivided" else 1)
    return replace(loop, fault=fault, size=size, micro_batches=micro_batches)


def with_a_fault(loop):
    rng = random.Random(loop.seed)
    fault = rng.choice([each for kinds in FAULTS.values() for each in kinds])
    return plant(loop, fault, 10 ** rng.uniform(-5, 0))


def build_model(loop):
    rate = 0.1 * ("dropout" in loop.habits)
    if loop.model == "own":
        model = SmallGPT(VOCABULARY, dropout=rate)
    elif loop.model == "classifier":
        model = classifier(VOCABULARY)
    else:
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        if loop.model != "gpt2":
            sizes |= {"intermediate_size": 48, "attention_dropout": rate}
        if loop.model not in ("gpt2", "gpt_neox"):
            sizes |= {"num_key_value_heads": 1, "head_dim": 16}
        if loop.model == "qwen3_moe":
            sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
            sizes |= {"output_router_logits": loop.loss == "inside"}
        family = "llama" if loop.model == "lora" else loop.model
        config = transformers.AutoConfig.for_model(
            family, vocab_size=VOCABULARY, use_cache=False, bos_token_id=1, eos_token_id=2, **sizes
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        if "checkpoints" in loop.habits:
            reentrant = loop.seed % 2 == 0 and loop.model != "qwen3_moe"
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if loop.precision == "bf16-weights":
        model = model.bfloat16()
    if loop.model == "lora":
        adapters = peft.LoraConfig(
            r=4, target_modules=["q_proj", "v_proj", "up_proj"], lora_dropout=rate
        )
        model = peft.get_peft_model(model, adapters)
    return model.train()


def build_optimizers(loop, model):
    named = {name: each for name, each in model.named_parameters() if each.requires_grad}
    tensors, usual = list(named.values()), {"lr": loop.lr, "weight_decay": 0.1 * (loop.seed % 2)}
    if loop.optimizer == "muon":
        matrices = [each for each in tensors if each.dim() == 2 and VOCABULARY not in each.shape]
        others = [each for each in tensors if each not in set(matrices)]
        return [
            kind(some, **usual)
            for kind, some in ((torch.optim.Muon, matrices), (torch.optim.AdamW, others))
            if some
        ]
    if loop.optimizer == "bitsandbytes":
        import bitsandbytes

        return [bitsandbytes.optim.AdamW8bit(tensors, min_8bit_size=512, **usual)]
    if loop.optimizer == "torchao":
        import torchao.optim

        return [
            torchao.optim.AdamW8bit(
                tensors, bf16_stochastic_round=loop.precision == "bf16-weights", **usual
            )
        ]
    sgd = usual | {"lr": 20 * loop.lr}
    make = {
        "adamw": lambda: torch.optim.AdamW(tensors, betas=(0.9, 0.95), **usual),
        "fused": lambda: torch.optim.AdamW(tensors, fused=True, **usual),
        "adam": lambda: torch.optim.Adam(tensors, loop.lr, weight_decay=0.01),
        "sgd": lambda: torch.optim.SGD(
            tensors, momentum=0.8 * (loop.seed % 3 > 0), dampening=0.1, **sgd
        ),
        "nesterov": lambda: torch.optim.SGD(tensors, momentum=0.8, nesterov=True, **sgd),
        "adafactor": lambda: torch.optim.Adafactor(tensors, **usual),
        "trainer-adafactor": lambda: transformers.Adafactor(
            tensors, scale_parameter=False, relative_step=False, **usual
        ),
    }
    return [make[loop.optimizer]()]


def make_batch(loop, rng):
    """The model's arguments, and the target of each position."""
    rows = rng.randint(2, 3)
    if loop.model == "classifier":
        inputs = torch.tensor([rng.gauss(0, 1) for _ in range(64 * rows)]).view(-1, 2, 8)
        targets = torch.tensor([rng.randrange(VOCABULARY) for _ in inputs])
        return {"input": inputs.bfloat16() if loop.precision == "bf16-weights" else inputs}, targets
    lengths = [12 if loop.batching == "full" else rng.randint(4, 12) for _ in range(rows)]
    documents = [torch.tensor([rng.randrange(3, VOCABULARY) for _ in range(n)]) for n in lengths]
    labels = [
        each.masked_fill(torch.arange(len(each)) < rng.randint(1, 3), -100) for each in documents
    ]
    if loop.batching == "packed":
        batch = {"input_ids": torch.cat(documents)[None], "labels": torch.cat(labels)[None]}
        batch["position_ids"] = torch.cat([torch.arange(n) for n in lengths])[None]
    else:
        side = "left" if loop.batching == "left" else "right"
        ids = torch.nn.utils.rnn.pad_sequence(documents, True, 0, side)
        batch = {"input_ids": ids, "attention_mask": (ids != 0).long()}
        batch["labels"] = torch.nn.utils.rnn.pad_sequence(labels, True, -100, side)
    return batch, functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)


def mean_loss(loop, call, batch, targets):
    if loop.model == "classifier":
        logits = call(batch["input"])
    elif loop.model == "own":
        if loop.loss == "inside":
            return call(batch["input_ids"], targets.clamp(min=-1))[1]
        logits = call(batch["input_ids"])[0]
    elif loop.loss == "inside":
        return call(**batch).loss
    else:
        logits = call(**{key: each for key, each in batch.items() if key != "labels"}).logits
    logits, targets = logits[targets != -100], targets[targets != -100]
    if loop.loss == "by-hand":
        return -logits.float().log_softmax(-1).gather(1, targets[:, None]).mean()
    loss = functional.cross_entropy(
        logits, targets, label_smoothing=0.1 * (loop.loss == "smoothed")
    )
    return (
        loss + 1e-3 * logits.float().logsumexp(-1).square().mean()
        if loop.loss == "z-loss"
        else loss
    )


def clip(loop, tensors):
    gradients = [each.grad for each in tensors if each.grad is not None]
    if loop.clipping == "norm":
        clip_grad_norm_(tensors, 0.3)
    elif loop.clipping == "value":
        clip_grad_value_(tensors, VALUE_LIMIT)
    elif loop.clipping == "groups":
        for some in (tensors[:3], tensors[3:]):
            clip_grad_norm_(some, 0.1)
    elif loop.clipping == "own-norm":
        norm = math.hypot(*(each.float().norm() for each in gradients))
        torch._foreach_mul_(gradients, min(1, 0.5 / (norm + 1e-6)))
    elif loop.clipping == "own-value":
        for each in gradients:
            each.clamp_(-VALUE_LIMIT, VALUE_LIMIT)


def norm_of(tensors):
    return math.hypot(*(each.double().norm() for each in tensors))


class Training:
    """`errors` gets the planted fault's real size in each recorded step, relative to the whole."""

    def __init__(self, loop):
        self.loop, self.errors = loop, []

    def __call__(self):
        loop = self.loop
        torch.manual_seed(loop.seed)
        rng = random.Random(loop.seed)
        self.model = build_model(loop)
        self.tensors = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizers = build_optimizers(loop, self.model)
        self.scaler = torch.amp.GradScaler("cpu", 2.0**12, enabled=loop.precision == "fp16")
        warm_up = 2 * ("warm-up" in loop.habits)
        schedules = [
            transformers.get_cosine_schedule_with_warmup(each, warm_up, 400)
            for each in self.optimizers
        ]
        for each in self.optimizers:
            each.register_step_pre_hook(self.before_step)
            each.register_step_post_hook(self.after_step)
        # Few batches, so that a long run learns them by heart.
        data = [make_batch(loop, rng) for _ in range(rng.choice([1, 3]) * loop.micro_batches)]
        for step in range(loop.skip + 12):
            self.faulty = loop.fault if step >= loop.skip else ""
            first = step * loop.micro_batches % len(data)
            self.take_step(data[first : first + loop.micro_batches])
            for each in schedules:
                each.step()
            if "validation" in loop.habits:
                with torch.set_grad_enabled(step % 2 == 0):
                    self.loss_of(self.model.eval(), *make_batch(loop, rng))
                self.model.train()

    def loss_of(self, model, batch, targets):
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.loop.precision)
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            call = model.forward if "direct" in self.loop.habits else model
            return mean_loss(self.loop, call, batch, targets)

    def take_step(self, batches):
        rest = self.optimizers
        with torch.compiler.set_stance("force_eager"):  # torchao would compile its step
            if "closure" in self.loop.habits:
                first, *rest = self.optimizers
                first.step(torch.enable_grad()(lambda: self.gradient(batches)))
            else:
                self.gradient(batches)
            for each in rest:
                self.scaler.step(each)
        self.scaler.update()

    def gradient(self, batches):
        loop = self.loop
        stale = [each.grad.clone() for each in self.tensors if each.grad is not None]
        if self.faulty != "stale":
            self.model.zero_grad(set_to_none="zeros" not in loop.habits)
        counts = [int((targets != -100).sum()) for _, targets in batches]
        late = (
            "late-division" in loop.habits
            and not loop.clipping.startswith("own")
            and not loop.fault
        )
        divisor = sum(counts) / (len(batches) if self.faulty == "undivided" else 1)
        for (batch, targets), count in zip(batches, counts, strict=True):
            loss = self.loss_of(self.model, batch, targets) * (count if late else count / divisor)
            self.scaler.scale(loss * (1 + loop.size if self.faulty == "factor" else 1)).backward()
        gradients = [each.grad for each in self.tensors if each.grad is not None]
        if self.faulty == "one-tensor":
            wrong = gradients[loop.seed % len(gradients)]
            # Where the loop's own clamp cuts every element, the training is that without the fault.
            least = float(wrong.abs().min()) / self.scaler.get_scale()
            if loop.clipping != "own-value" or least < VALUE_LIMIT:
                self.errors.append(loop.size * norm_of([wrong]) / norm_of(gradients))
            wrong.mul_(1 + loop.size)
        elif self.faulty == "stale" and stale and not self.scaler.is_enabled():
            fresh = [now - old for now, old in zip(gradients, stale, strict=True)]
            self.errors.append(norm_of(stale) / norm_of(fresh))
        elif self.faulty in ("factor", "undivided"):
            self.errors.append(loop.size if self.faulty == "factor" else len(batches) - 1)
        if late:
            torch._foreach_div_(gradients, divisor)
        if loop.clipping != "none":
            for each in self.optimizers:
                self.scaler.unscale_(each)
            clip(loop, self.tensors)

    def before_step(self, optimizer, *_):
        self.before = [each.detach().clone() for each in self.tensors]

    def after_step(self, optimizer, *_):
        loop = self.loop
        if self.faulty not in FAULTS["update"]:
            return
        change = {"length": loop.size, "one-update": loop.size, "uphill": -2, "still": -1}[
            self.faulty
        ]
        steps = [
            each.detach().double() - old
            for each, old in zip(self.tensors, self.before, strict=True)
        ]
        errors = []
        for i, (each, step) in enumerate(zip(self.tensors, steps, strict=True)):
            if self.faulty != "one-update" or i == loop.seed % len(steps):
                right = each.detach().clone()
                each.data.copy_(right + change * step)
                errors.append(each.detach().double() - right)
        if norm_of(steps) > 0:
            self.errors.append(norm_of(errors) / norm_of(steps))


def may_be_undecided(loop):
    """The stages that the loop's habits can keep from a decision. All others are due one."""
    stages = set()
    if loop.fault == "one-tensor":  # a change after backward that is no known form of clipping
        stages.add("gradient")
    if loop.fault == "factor" and loop.micro_batches == 1:  # a constant times the mean is legal
        stages.add("gradient")
    if loop.precision != "fp32" and loop.skip >= 15:  # data learnt by heart leaves mostly rounding
        stages.add("gradient")
    if loop.precision == "bf16-weights":  # a small update rounds away
        stages.add("update")
    if loop.optimizer == "muon" and loop.micro_batches == 1:  # it blows up a low rank's noise
        stages.add("update")
    return stages


def why_wrong(loop, result, error=0):
    """Empty if the verdict is right. `error` is the planted fault's real size."""
    if result["verdict"] == "fail":
        return "" if loop.fault else "false alarm"
    if result["verdict"] not in ("pass", "incomplete"):
        return "no verdict"
    resolution, excused = result["resolution"], may_be_undecided(loop)
    coarse = {stage for stage in FAULTS if resolution[stage] is None or resolution[stage] > 0.5}
    if coarse - excused or (result["verdict"] == "incomplete" and not excused):
        return "undecided"
    if result["verdict"] == "incomplete":
        return ""
    if loop.precision == "fp32" and loop.skip < 15 and resolution["gradient"] > FP32_RESOLUTION:
        return "too coarse"
    stage = "update" if loop.fault in FAULTS["update"] else "gradient"
    return "pass above its resolution" if error > resolution[stage] else ""


def judge(loop):
    """The result, and why it is wrong, if it is."""
    training = Training(loop)
    result = check_function(training, skip=loop.skip)
    return result, why_wrong(loop, result, max(training.errors, default=0))
