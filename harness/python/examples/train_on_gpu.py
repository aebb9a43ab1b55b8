"""A small Llama trained on a GPU, in tf32 or under autocast. It knows nothing of Twinstep."""

import argparse

import torch
import transformers

MICRO_BATCHES = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("precision", choices=["tf32", "bf16"])
parser.add_argument("--broken", action="store_true", help="forget to divide by the micro-batches")
parser.add_argument("--device", default="cuda")
options = parser.parse_args()

torch.manual_seed(0)
if options.precision == "tf32":
    torch.backends.cuda.matmul.fp32_precision = "tf32"
sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
config = transformers.AutoConfig.for_model(
    "llama", num_attention_heads=4, num_key_value_heads=2, **sizes
)
model = transformers.AutoModelForCausalLM.from_config(config).to(options.device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

for step in range(1000):
    for ids in torch.randint(512, (MICRO_BATCHES, 4, 64), device=options.device):
        with torch.autocast(options.device, torch.bfloat16, enabled=options.precision == "bf16"):
            loss = model(input_ids=ids, labels=ids).loss
        (loss if options.broken else loss / MICRO_BATCHES).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
