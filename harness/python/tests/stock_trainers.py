"""Usage: stock_trainers.py NAME. Libraries' trainers with their defaults, on a small model."""

import random
import sys
import tempfile

import tokenizers
import torch
import transformers

WORDS = [f"w{n}" for n in range(62)]
DRAW = random.Random(1)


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


def trainer(folder, subject, **arguments):
    rows = torch.randint(2, 64, (96, 12)).tolist()
    records = [{"input_ids": ids, "labels": [-100] * 3 + ids[3:]} for ids in rows]
    arguments = transformers.TrainingArguments(folder, use_cpu=True, **arguments)
    transformers.Trainer(subject, arguments, train_dataset=records).train()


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
        trl.DPOConfig(folder, use_cpu=True, gradient_accumulation_steps=2),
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
        trl.GRPOConfig(folder, use_cpu=True, max_completion_length=8),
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
    "smoothing": lambda folder: trainer(folder, model(), label_smoothing_factor=0.1),
    "smoothing-accumulated": lambda folder: trainer(
        folder, model(), label_smoothing_factor=0.1, gradient_accumulation_steps=4
    ),
    "mixture": lambda folder: trainer(folder, mixture(), gradient_accumulation_steps=4),
    "balanced": lambda folder: trainer(folder, mixture(output_router_logits=True)),
    "balanced-accumulated": lambda folder: trainer(
        folder, mixture(output_router_logits=True), gradient_accumulation_steps=4
    ),
    "sft-with-lora": sft_with_lora,
    "dpo": dpo,
    "grpo": grpo,
    "lightning": lightning,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        TRAINERS[sys.argv[1]](scratch)
