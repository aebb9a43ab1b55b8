"""Small models, data and training loops for the recorder to watch."""

import random

import torch
import transformers

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make_model(model_type="llama", **options):
    torch.manual_seed(1)
    if model_type in ("llama", "qwen2", "qwen3", "mistral", "gemma3_text", "phi3"):
        options.setdefault("num_key_value_heads", 2)
    config = transformers.AutoConfig.for_model(model_type, **(SIZES | options))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # so that no gain or bias can be ignored unnoticed
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model.train()


def make_documents(count=24, longest=30):
    """Of very different lengths, each with a masked prompt."""
    rng = random.Random(1)
    documents = []
    for _ in range(count):
        ids = [rng.randrange(3, VOCABULARY) for _ in range(rng.randint(3, longest))]
        prompt = rng.randint(1, len(ids) - 1)
        documents.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return documents


def padded(documents):
    def pad(rows, value):
        tensors = [torch.as_tensor(row) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    return {
        "input_ids": pad([each["input_ids"] for each in documents], 0),
        "labels": pad([each["labels"] for each in documents], -100),
        "attention_mask": pad([[1] * len(each["input_ids"]) for each in documents], 0),
    }


def packed(documents):
    return {
        "input_ids": torch.tensor([[i for each in documents for i in each["input_ids"]]]),
        "labels": torch.tensor([[i for each in documents for i in each["labels"]]]),
        "position_ids": torch.cat([torch.arange(len(each["labels"])) for each in documents])[None],
        "use_cache": False,  # with a cache, transformers takes the row for one document
    }


def targets_in(documents):
    return sum(label != -100 for each in documents for label in each["labels"][1:])


def in_groups(items, size):
    return [items[i : i + size] for i in range(0, len(items), size)]


def train(model, optimizer, documents, *, collate=padded, autocast=None, scaler=None, **options):
    """Steps of 8 documents, in micro-batches of 2. `mean_of_means` is a fault."""
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in in_groups(documents, 8):
        for batch in in_groups(step, 2):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = model(**collate(batch)).loss
            share = 1 / 4 if options.get("mean_of_means") else targets_in(batch) / targets_in(step)
            scaler.scale(loss * share).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if "scheduler" in options:
            options["scheduler"].step()
