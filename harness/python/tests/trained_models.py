"""Usage: trained_models.py MODEL lora|whole|fused DATA.jsonl [KEY=JSON]...

Three steps of TRL's SFTTrainer in bf16, on questions and answers. `fused` trains the whole model on
hand-written kernels. The keys change the trainer's arguments.
"""

import json
import sys
import tempfile
from pathlib import Path

import datasets
import peft
import transformers
import trl

name, way, data = sys.argv[1:4]
changes = {key: json.loads(value) for key, value in (one.split("=", 1) for one in sys.argv[4:])}
records = [json.loads(each) for each in Path(data).read_text().splitlines()[:64]]
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")
if way == "fused":
    from kernels import fuse

    fuse(model)
with tempfile.TemporaryDirectory() as folder:
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3}
    trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, use_cpu=True, save_strategy="no", **settings | changes),
        train_dataset=datasets.Dataset.from_list(
            [{"prompt": each["question"], "completion": "\n" + each["answer"]} for each in records]
        ),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if way == "lora" else None,
    ).train()
