"""A transformers training loop as a peer of `twinstep bench`; ci/measure/peers runs it."""

import argparse
import fnmatch
import importlib.metadata
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from matrix_libraries import LIBRARIES, use_library
from timm_lamb import lamb_class
from transformers import AutoModelForCausalLM

IGNORED = -100
Document = dict[str, list[int]]
Batch = dict[str, torch.Tensor]


def alone(documents: list[Document], _tokens: int) -> Iterator[Batch]:
    for document in documents:
        yield {key: torch.tensor([document[key]]) for key in ("input_ids", "labels")}


def longest_first(documents: list[Document]) -> list[Document]:
    return sorted(documents, key=lambda document: -len(document["input_ids"]))


def padded(documents: list[Document], tokens: int) -> Iterator[Batch]:
    """Grouped by length and padded on the right, where causal attention needs no mask."""
    left = longest_first(documents)
    while left:
        width = len(left[0]["input_ids"])
        rows, left = left[: tokens // width], left[tokens // width :]
        yield {
            key: torch.tensor([row[key] + [filler] * (width - len(row[key])) for row in rows])
            for key, filler in (("input_ids", 0), ("labels", IGNORED))
        }


def packed_rows(documents: list[Document], tokens: int) -> list[Document]:
    """First-fit decreasing. transformers finds the documents by their positions."""
    rows: list[Document] = []
    for document in longest_first(documents):
        length = len(document["input_ids"])
        row = next((row for row in rows if len(row["input_ids"]) + length <= tokens), None)
        if row is None:
            rows.append({"input_ids": [], "labels": [], "position_ids": []})
            row = rows[-1]
        row["input_ids"] += document["input_ids"]
        row["labels"] += [IGNORED, *document["labels"][1:]]
        row["position_ids"] += range(length)
    return rows


def packed(documents: list[Document], tokens: int) -> Iterator[Batch]:
    for row in packed_rows(documents, tokens):
        yield {key: torch.tensor([values]) for key, values in row.items()}


def packed_in_short_rows(documents: list[Document], tokens: int) -> Iterator[Batch]:
    """Attention under a dense mask costs a row's square. Rows of twice the longest fill well."""
    width = min(2 * max(len(each["input_ids"]) for each in documents), tokens)
    rows, count = packed_rows(documents, width), tokens // width
    for first in range(0, len(rows), count):
        some = rows[first : first + count]
        longest = max(len(row["input_ids"]) for row in some)
        yield {
            key: torch.tensor([row[key] + [filler] * (longest - len(row[key])) for row in some])
            for key, filler in (("input_ids", 0), ("labels", IGNORED), ("position_ids", 0))
        }


WAYS = {
    "padded": padded,
    "packed": packed,
    "document": alone,
    "compiled": alone,
    "compiled-targets": alone,  # and the head on targets only, through logits_to_keep
    "compiled-padded": padded,
    "compiled-packed": packed_in_short_rows,
    "compiled-flex": packed,  # with FlexAttention, which skips what is masked; on a GPU only
}


def make_optimizer(model: torch.nn.Module, spec: dict[str, Any]) -> torch.optim.Optimizer:
    groups: dict[float, list[torch.Tensor]] = {}
    for name, weight in model.named_parameters():
        exempt = any(fnmatch.fnmatchcase(name, glob) for glob in spec["no_decay"])
        groups.setdefault(0.0 if exempt else spec["weight_decay"], []).append(weight)
    parameters = [{"params": each, "weight_decay": decay} for decay, each in groups.items()]
    options = {"lr": spec["lr"], "betas": tuple(spec["betas"]), "eps": spec["eps"]}
    if spec["name"] == "adamw":
        return torch.optim.AdamW(parameters, fused=True, **options)
    if spec["variant"] not in ("apex", "optax"):
        raise SystemExit(f"timm's Lamb has no {spec['variant']} variant; use apex or optax")
    options |= {"max_grad_norm": None, "always_adapt": spec["variant"] != "apex"}
    return lamb_class()(parameters, **options)


class Loop:
    def __init__(self, way: str, folder: str, scenario: dict[str, Any]) -> None:
        if scenario["precision"] == "fp16":
            raise SystemExit("the transformers peer trains in fp32 or bf16")
        if way == "compiled-flex" and scenario["device"] != "cuda":
            raise SystemExit("FlexAttention has a backward pass on a GPU only")
        if scenario["loss"]["weighting"] != "token":
            raise SystemExit('the transformers peer has loss.weighting = "token" only')
        if scenario["loss"].get("name", "cross_entropy") != "cross_entropy":
            raise SystemExit('the transformers peer has loss.name = "cross_entropy" only')
        self.way = way
        self.scenario = scenario
        self.device = scenario["device"]
        attention = "flex_attention" if way == "compiled-flex" else None
        self.model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation=attention
        )
        self.model.to(self.device).train()
        self.optimizer = make_optimizer(self.model, scenario["optimizer"])
        compiled = way.startswith("compiled")
        self.summed_loss = torch.compile(self.forward, dynamic=True) if compiled else self.forward

    def forward(self, inputs: Batch, targets: torch.Tensor) -> torch.Tensor:
        logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum")

    def backward(self, documents: list[Document]) -> float | None:
        count = sum(label != IGNORED for each in documents for label in each["labels"][1:])
        if count == 0:
            return None
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for batch in WAYS[self.way](documents, self.scenario["batch"]["micro_batch_tokens"]):
            shifted = torch.nn.functional.pad(batch.pop("labels")[:, 1:], (0, 1), value=IGNORED)
            targets = shifted.flatten()
            if self.way == "compiled-targets":
                batch["logits_to_keep"] = (targets != IGNORED).nonzero().flatten()
                targets = targets[batch["logits_to_keep"]]
            inputs = {key: self.upload(each) for key, each in batch.items()}
            narrow = self.scenario["precision"] == "bf16"
            with torch.autocast(self.device, torch.bfloat16, enabled=narrow):
                loss = self.summed_loss(inputs, self.upload(targets)) / count
            loss.backward()
            total += loss.detach()
        return float(total)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Without waiting for the GPU, as a DataLoader with pinned memory lets a loop do."""
        return tensor.pin_memory().cuda(non_blocking=True) if self.device == "cuda" else tensor

    def step(self, documents: list[Document], lr: float) -> float | None:
        self.optimizer.zero_grad()
        loss = self.backward(documents)
        if loss is not None:
            if clip_norm := self.scenario["optimizer"].get("clip_norm"):
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip_norm)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
        if self.device == "cuda":
            torch.cuda.synchronize()  # a timed step is over when the device is done
        return loss


def peak_resident_bytes() -> int:
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index("VmHWM:") + 1]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("--library", choices=LIBRARIES, help="of the CPU's matrix products")
    options = parser.parse_args()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print is no answer

    first = json.loads(sys.stdin.readline())
    torch.set_num_threads(first["threads"])
    about = {"library": use_library(options.library)} if options.library else {}
    loop = Loop(options.way, first["model"], first["scenario"])
    loop.backward(first["documents"])  # compiles, and warms up
    versions = {name: importlib.metadata.version(name) for name in ("transformers", "timm")}
    print(json.dumps({"torch": torch.__version__, **versions, **about}), file=answers)
    for line in sys.stdin:
        request = json.loads(line)
        loss = loop.step(request["documents"], request["lr"])
        print(
            json.dumps({"loss": loss, "peak_resident_bytes": peak_resident_bytes()}), file=answers
        )


if __name__ == "__main__":
    main()
