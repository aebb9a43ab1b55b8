"""Usage: trainer_loop.py TRACE. transformers' Trainer, with gradient accumulation."""

import sys

from subjects import make_documents, make_model, padded
from transformers import Trainer, TrainingArguments

import twinstep


def arguments_for(trace):
    return {
        "output_dir": f"{trace}.out",
        "use_cpu": True,
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "warmup_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def record_trainer(trace, **options):
    documents = make_documents()
    schedule = twinstep.Schedule("linear", lr=0.01, steps=3, warmup_steps=1)
    Trainer(
        make_model(),
        TrainingArguments(**arguments_for(trace), **options),
        data_collator=padded,
        train_dataset=documents,
        callbacks=[twinstep.RecorderCallback(trace, dataset=documents, schedule=schedule)],
    ).train()


if __name__ == "__main__":
    record_trainer(sys.argv[1])
