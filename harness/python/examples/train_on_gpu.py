"""A Llama trained on a GPU, in tf32 or under autocast. It knows nothing of Twinstep."""

import argparse
import os
import tempfile

import torch
import transformers
from torch.distributed.fsdp import fully_shard

MICRO_BATCHES, ROWS = 4, 4
WAYS = ("fused", "plain", "compiled", "triton", "trainer", "fsdp")
SHAPES = {  # vocabulary, width, the MLP's width, layers, heads, the length of a row
    "tiny": (512, 128, 256, 2, 4, 64),
    "20m": (32768, 384, 1024, 4, 6, 128),
    "1.5b": (151936, 1536, 8960, 28, 12, 1024),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("precision", choices=["tf32", "bf16"])
parser.add_argument("--shape", choices=SHAPES, default="tiny")
parser.add_argument("--way", choices=WAYS, default="fused", help="all but plain fuse AdamW")
parser.add_argument("--dropout", type=float, default=0, help="in attention")
parser.add_argument("--broken", action="store_true", help="plant a fault in the gradient")
parser.add_argument("--device", default="cuda")
options = parser.parse_args()

if options.way == "fsdp":  # under torchrun
    torch.distributed.init_process_group()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
if options.precision == "tf32":
    torch.backends.cuda.matmul.fp32_precision = "tf32"
vocabulary, width, mlp_width, layers, heads, length = SHAPES[options.shape]
config = transformers.LlamaConfig(
    vocab_size=vocabulary,
    hidden_size=width,
    intermediate_size=mlp_width,
    num_hidden_layers=layers,
    num_attention_heads=heads,
    num_key_value_heads=2,
    tie_word_embeddings=True,
    attention_dropout=options.dropout,
)
with torch.device(options.device):
    model = transformers.AutoModelForCausalLM.from_config(config)
batches = torch.randint(vocabulary, (100, MICRO_BATCHES, ROWS, length))


def train_with_the_trainer() -> None:
    if options.broken:
        model.model.layers[1].mlp.up_proj.weight.register_hook(lambda gradient: 1.01 * gradient)
    prompt = torch.arange(length) < length // 4
    data = [{"input_ids": x, "labels": x.masked_fill(prompt, -100)} for x in batches.flatten(0, 2)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=ROWS,
            gradient_accumulation_steps=MICRO_BATCHES,
            bf16=options.precision == "bf16",
            use_cpu=options.device == "cpu",
        )
        transformers.Trainer(model, arguments, train_dataset=data).train()


def train_in_a_loop() -> None:
    divisor = MICRO_BATCHES
    if options.way == "triton":
        import triton_swiglu

        triton_swiglu.patch(model, options.broken)
    elif options.broken:
        divisor = 1
    if options.way == "fsdp":
        for module in (*model.model.layers, model):
            fully_shard(module)
    run = torch.compile(model) if options.way == "compiled" else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=options.way != "plain")
    for step, micro_batches in enumerate(batches.to(options.device)):
        for ids in micro_batches:
            with torch.autocast(options.device, torch.bfloat16, options.precision == "bf16"):
                loss = run(input_ids=ids, labels=ids).loss
            (loss / divisor).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(step, loss.item())


(train_with_the_trainer if options.way == "trainer" else train_in_a_loop)()
