"""Usage: large_traces.py LAYERS TOKENS [KEY=JSON]...

The judge's peak memory and time on one step of a model in Qwen2-0.5B's shape, all of it trained
with AdamW. The keys change its config.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import Process

CONFIG = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def write_trace(folder, layers, tokens, changes):
    import torch
    import transformers

    import twinstep
    from twinstep.capture.layouts.twin import on_disk

    torch.manual_seed(0)
    config = transformers.Qwen2Config(num_hidden_layers=layers, **CONFIG | changes)
    model = transformers.Qwen2ForCausalLM(config)
    ids = torch.randint(config.vocab_size, (1, tokens))
    loss = model(ids, labels=ids).loss
    loss.backward()
    kinds = {each: {} for each in ("weights", "gradient", "updated", "m", "v")}
    for name, each in model.named_parameters():
        kinds["weights"][name], kinds["gradient"][name] = on_disk(each), each.grad
        optimizer = torch.optim.AdamW([each], 1e-3, weight_decay=0)
        optimizer.step()
        kinds["updated"][name] = each
        for slot, key in (("m", "exp_avg"), ("v", "exp_avg_sq")):
            kinds[slot][name] = on_disk(optimizer.state[each][key])
    settings = {"name": "adamw", "eps": 1e-8}
    writer = twinstep.TraceWriter(folder, model=config.to_dict(), optimizer=settings)
    documents = [{"input_ids": ids[0].tolist(), "labels": ids[0].tolist()}]
    writer.add_step(lr=1e-3, documents=documents, loss=loss.item(), **kinds)
    print(f"{model.num_parameters():,} parameters, {tokens:,} tokens", end=": ", flush=True)


if __name__ == "__main__":
    changes = {key: json.loads(value) for key, value in (one.split("=") for one in sys.argv[3:])}
    with tempfile.TemporaryDirectory() as scratch:
        writing = Process(target=write_trace, args=(scratch, *map(int, sys.argv[1:3]), changes))
        writing.start()
        writing.join()
        began = time.monotonic()
        words = [os.environ["TWINSTEP_PROGRAM"], "check", scratch, "--require", "gradient,update"]
        _, status, usage = os.wait4(subprocess.Popen(words, stdout=sys.stderr).pid, 0)
        print(
            f"exit {os.waitstatus_to_exitcode(status)}, {usage.ru_maxrss * 1024 / 1e9:.2f} GB, "
            f"{time.monotonic() - began:.0f} s"
        )
