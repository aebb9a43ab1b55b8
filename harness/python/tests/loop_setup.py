"""Builds a seeded loop's model, optimizers and batches, and its usual cross-entropy."""

from functools import partial

import model_kinds
import peft
import torch
import transformers
from loop_losses import OBJECTIVES, PositionLoss
from loop_networks import NETWORKS, Network
from loop_optimizers import UPDATES
from own_models import SmallGPT, classifier
from torch.nn import functional
from torch.utils._pytree import tree_map_only

VOCABULARY = 61
MIXTURES = ("qwen3_moe", "gpt_oss", "qwen3_next")
LENGTH, FEATURES = 6, 8  # of a network's inputs


def dtype_of(loop):
    return torch.bfloat16 if loop.precision == "bf16-weights" else torch.float32


def classes_of(loop):
    return 10 if loop.model in NETWORKS else VOCABULARY


def add_noise(embedding, _, output):
    """NEFTune's."""
    return output + torch.empty_like(output).uniform_(-0.02, 0.02) if embedding.training else output


def build_model(loop, inputs=None, outputs=None):
    rate = 0.1 * ("dropout" in loop.habits)
    if loop.model in NETWORKS:
        sizes = inputs or FEATURES, outputs or classes_of(loop)
        model = Network(loop.model, *sizes, loop.draws, "own-activation" in loop.habits)
    elif outputs:  # a language model's critic
        return Network("mlp", VOCABULARY, outputs, tokens=True).to(loop.device, dtype_of(loop))
    elif loop.model == "own":
        model = SmallGPT(VOCABULARY, dropout=rate)
    elif loop.model == "classifier":
        model = classifier(VOCABULARY)
    else:
        times = 3 if loop.sampled else 1
        sizes = {"hidden_size": 32 * times, "num_hidden_layers": 2, "num_attention_heads": 2}
        if loop.model != "gpt2":
            sizes |= {
                "intermediate_size": 48 * times,
                "attention_dropout": rate * (not loop.sampled),
            }
        elif loop.sampled:
            sizes |= {"attn_pdrop": 0}
        if loop.model not in ("gpt2", "gpt_neox"):
            sizes |= {"num_key_value_heads": 1, "head_dim": 16}
        if loop.sampled:
            sizes |= model_kinds.FAMILIES.get(loop.model, {})
        if loop.model in MIXTURES:
            sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
            sizes |= {"output_router_logits": loop.loss == "inside"}
        family = "llama" if loop.model == "lora" else loop.model
        config = transformers.AutoConfig.for_model(
            family, vocab_size=VOCABULARY, use_cache=False, bos_token_id=1, eos_token_id=2, **sizes
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        if "noise" in loop.draws:
            model.get_input_embeddings().register_forward_hook(add_noise)
        if "checkpoints" in loop.habits:
            reentrant = loop.seed % 2 == 0 and loop.model not in MIXTURES
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if loop.precision == "bf16-weights":
        model = model.bfloat16()
    if loop.model == "lora":
        adapters = peft.LoraConfig(
            r=4, target_modules=["q_proj", "v_proj", "up_proj"], lora_dropout=rate
        )
        model = peft.get_peft_model(model, adapters)
    return model.to(loop.device).train()


def build_optimizers(loop, tensors):
    if loop.optimizer in UPDATES:
        return [UPDATES[loop.optimizer](tensors, loop.lr)]
    usual = {"lr": loop.lr, "weight_decay": 0.1 * (loop.seed % 2)}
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


def make_sequences(loop, rng):
    rows, generator = rng.randint(3, 6), torch.Generator().manual_seed(rng.randrange(2**31))
    inputs = torch.randn(rows, LENGTH, FEATURES, generator=generator)
    targets = torch.randint(classes_of(loop), (rows, LENGTH), generator=generator)
    if loop.batching != "full":
        for row in targets:
            row[rng.randint(2, LENGTH) :] = -100
    return {"input": inputs}, targets


def make_batch(loop, rng):
    """The model's arguments, and the target of each position."""
    if loop.model in NETWORKS:
        return make_sequences(loop, rng)
    rows = rng.randint(2, 3)
    if loop.model == "classifier":
        inputs = torch.tensor([rng.gauss(0, 1) for _ in range(64 * rows)]).view(-1, 2, 8)
        targets = torch.tensor([rng.randrange(VOCABULARY) for _ in inputs])
        return {"input": inputs.bfloat16() if loop.precision == "bf16-weights" else inputs}, targets
    most = 24 if loop.sampled else 12
    lengths = [most if loop.batching == "full" else rng.randint(4, most) for _ in range(rows)]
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
    if "input" in batch:
        logits = call(batch["input"].to(dtype_of(loop)))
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


class UsualLoss(PositionLoss):
    """`mean_loss`, which calls the model as it sees fit."""

    def loss(self, call, batch, reduction, turn):
        model = self.model.forward if "direct" in self.loop.habits else self.model
        inputs = batch["inputs"]
        arguments = {"input": inputs} if torch.is_tensor(inputs) else inputs
        mean = mean_loss(self.loop, model, arguments, batch["targets"])
        return mean if reduction == "mean" else mean * self.count(batch)


def build_objective(loop):
    kind = OBJECTIVES.get(loop.loss, UsualLoss)
    objective = kind(loop, partial(build_model, loop), FEATURES, classes_of(loop))
    if loop.loss == "contrastive":  # for its temperature
        objective.model.to(loop.device, dtype_of(loop))
    return objective


def make_annotated_batch(loop, objective, rng):
    arguments, targets = make_batch(loop, rng)
    batch = {"inputs": arguments.get("input", arguments), "targets": targets}
    if loop.loss in OBJECTIVES:
        batch |= objective.annotate(batch, torch.Generator().manual_seed(rng.randrange(2**31)))
    return tree_map_only(torch.Tensor, lambda each: each.to(loop.device), batch)


def outputs_of(loop, model, *inputs):
    """In fp32, whatever the model's signature."""
    call = model.forward if "direct" in loop.habits else model
    if torch.is_tensor(inputs[0]):
        outputs = call(*(each.to(dtype_of(loop)) for each in inputs))
    elif isinstance(model, Network):
        outputs = call(inputs[0]["input_ids"])
    elif isinstance(model, SmallGPT):
        outputs = call(inputs[0]["input_ids"])[0]
    else:
        outputs = call(**{key: each for key, each in inputs[0].items() if key != "labels"}).logits
    return outputs.float() if torch.is_tensor(outputs) else [each.float() for each in outputs]
