"""Usage: stock_trainers.py NAME [KEY=JSON]...

Libraries' trainers with their defaults, on a small model. The keys change their arguments.
"""

import json
import os
import random
import sys
import tempfile

import tokenizers
import torch
import transformers

WORDS = [f"w{n}" for n in range(62)]
DRAW = random.Random(1)
CHANGES = {key: json.loads(value) for key, value in (each.split("=", 1) for each in sys.argv[2:])}


def text():
    return " " + " ".join(DRAW.choices(WORDS, k=DRAW.randint(3, 9)))


def tokenizer():
    vocabulary = {word: n for n, word in enumerate(["<pad>", "<end>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>"
    )


def model(family="llama", **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        eos_token_id=1,
        **more,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def mixture(**more):
    return model(
        "qwen3_moe",
        head_dim=16,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        **more,
    )


def dataset(*columns):
    import datasets

    return datasets.Dataset.from_list([{each: text() for each in columns} for _ in range(64)])


def trainer(folder, subject, before_trainer=None, **arguments):
    rows = torch.randint(2, 64, (96, 12)).tolist()
    records = [{"input_ids": ids, "labels": [-100] * 3 + ids[3:]} for ids in rows]
    arguments = transformers.TrainingArguments(
        **{"output_dir": folder, "use_cpu": True} | arguments | CHANGES
    )
    if before_trainer:
        before_trainer()
    transformers.Trainer(subject, arguments, train_dataset=records).train(
        arguments.resume_from_checkpoint
    )


def as_on_gpus():
    """accelerate shards only there."""
    import accelerate

    state = accelerate.PartialState._shared_state
    state |= {
        "num_processes": int(os.environ["WORLD_SIZE"]),
        "process_index": int(os.environ["RANK"]),
        "distributed_type": accelerate.DistributedType.MULTI_GPU,
        "device": torch.device("cpu"),
    }


def with_fsdp(folder, version):
    config = {"version": version, "fsdp_version": version, "sync_module_states": False}
    trainer(folder, model(), as_on_gpus, fsdp="full_shard auto_wrap", fsdp_config=config)


def with_zero(folder, stage):
    from sharded_trainers import import_deepspeed

    import_deepspeed()
    automatic = (
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    buckets = {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    config = dict.fromkeys(automatic, "auto") | {"zero_optimization": {"stage": stage} | buckets}
    trainer(folder, model(), as_on_gpus, use_cpu=False, ddp_backend="gloo", deepspeed=config)


def with_tp_plan(folder, counts_targets):
    model().save_pretrained(folder)
    subject = transformers.AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    subject.accepts_loss_kwargs = counts_targets
    trainer(folder, subject, as_on_gpus)


def sft_with_lora(folder):
    import peft
    import trl

    trl.SFTTrainer(
        model(),
        trl.SFTConfig(folder, use_cpu=True, gradient_accumulation_steps=2),
        train_dataset=dataset("prompt", "completion"),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(lora_dropout=0.1, task_type="CAUSAL_LM"),
    ).train()


def dpo(folder):
    import trl

    trl.DPOTrainer(
        model(),
        model(),
        trl.DPOConfig(folder, use_cpu=True, **{"gradient_accumulation_steps": 2} | CHANGES),
        train_dataset=dataset("prompt", "chosen", "rejected"),
        processing_class=tokenizer(),
    ).train()


def grpo(folder):
    import trl

    def reward(completions, **_):
        return [float(len(each)) for each in completions]

    trl.GRPOTrainer(
        model(),
        reward,
        trl.GRPOConfig(folder, use_cpu=True, max_completion_length=8, **CHANGES),
        train_dataset=dataset("prompt"),
        processing_class=tokenizer(),
    ).train()


def lightning(folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model()

        def training_step(self, ids, _):
            return self.model(input_ids=ids, labels=ids).loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    loader = torch.utils.data.DataLoader(torch.randint(64, (32, 12)), batch_size=4)
    lightning.Trainer(
        default_root_dir=folder, max_epochs=2, accumulate_grad_batches=4, gradient_clip_val=0.5
    ).fit(Module(), loader, loader)


TRAINERS = {
    "plain": lambda folder: trainer(folder, model()),
    "smoothing": lambda folder: trainer(folder, model(), label_smoothing_factor=0.1),
    "smoothing-accumulated": lambda folder: trainer(
        folder, model(), label_smoothing_factor=0.1, gradient_accumulation_steps=4
    ),
    "mixture": lambda folder: trainer(folder, mixture(), gradient_accumulation_steps=4),
    "balanced": lambda folder: trainer(folder, mixture(output_router_logits=True)),
    "balanced-accumulated": lambda folder: trainer(
        folder, mixture(output_router_logits=True), gradient_accumulation_steps=4
    ),
    "fsdp1": lambda folder: with_fsdp(folder, 1),
    "fsdp2": lambda folder: with_fsdp(folder, 2),
    "zero2": lambda folder: with_zero(folder, 2),
    "zero3": lambda folder: with_zero(folder, 3),
    "tp-plan": lambda folder: with_tp_plan(folder, True),
    "tp-plan-uncounted": lambda folder: with_tp_plan(folder, False),
    "sft-with-lora": sft_with_lora,
    "dpo": dpo,
    "grpo": grpo,
    "lightning": lightning,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        TRAINERS[sys.argv[1]](scratch)
