"""Times one optimizer step on GPT-2's 124M parameters, ours beside others' (ci/measure/peers)."""

import argparse
import importlib.metadata
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import optax
import torch
from timm_lamb import lamb_class
from transformers import GPT2Config, GPT2LMHeadModel

SETTINGS: dict[str, Any] = {"lr": 1e-3, "eps": 1e-6, "weight_decay": 0.01}  # none of them clips
BASELINE = "PyTorch fused AdamW"
STEPS_A_SAMPLE = 3
LONGEST_SPIN = 0.25  # seconds, of an OpenMP thread after its work

Sampler = Callable[[], float]  # returns the seconds of one step
Shapes = list[tuple[int, ...]]


def sampler_of(step: Callable[[], object]) -> Sampler:
    """As a Google Benchmark case is timed: one step to warm up, then the mean of a few."""

    def sample() -> float:
        step()
        start = time.perf_counter()
        for _ in range(STEPS_A_SAMPLE):
            step()
        return (time.perf_counter() - start) / STEPS_A_SAMPLE

    return sample


def twinstep_lamb(benchmarks: str) -> float:
    command = [
        benchmarks,
        "--benchmark_filter=^lamb/cpu/fp32",
        f"--benchmark_min_time={STEPS_A_SAMPLE}x",
        "--benchmark_format=json",
    ]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return float(report["benchmarks"][0]["real_time"]) / 1000


def in_torch(make: Callable[..., Any], shapes: Shapes, **options: object) -> Sampler:
    weights = [torch.nn.Parameter(torch.full(shape, 0.02)) for shape in shapes]
    for weight in weights:
        weight.grad = torch.full_like(weight, 0.01)
    return sampler_of(make(weights, **SETTINGS, **options).step)


def optax_lamb(shapes: Shapes) -> Sampler:
    lamb = optax.lamb(SETTINGS["lr"], eps=SETTINGS["eps"], weight_decay=SETTINGS["weight_decay"])
    gradient = [jax.numpy.full(shape, 0.01, "float32") for shape in shapes]
    weights = [jax.numpy.full(shape, 0.02, "float32") for shape in shapes]
    state = lamb.init(weights)

    def update(weights: Any, state: Any, gradient: Any) -> tuple[Any, Any]:
        changes, state = lamb.update(gradient, state, weights)
        return optax.apply_updates(weights, changes), state

    compiled = jax.jit(update, donate_argnums=(0, 1))

    def step() -> None:
        nonlocal weights, state
        weights, state = jax.block_until_ready(compiled(weights, state, gradient))

    return sampler_of(step)


def make_samplers(benchmarks: str) -> dict[str, Sampler]:
    with torch.device("meta"):
        shapes = [tuple(each.shape) for each in GPT2LMHeadModel(GPT2Config()).parameters()]
    samplers: dict[str, Sampler] = {
        "Twinstep LAMB": partial(twinstep_lamb, benchmarks),
        BASELINE: in_torch(torch.optim.AdamW, shapes, fused=True),
        "timm Lamb": in_torch(lamb_class(), shapes, max_grad_norm=None),
        "optax lamb, jit": optax_lamb(shapes),
    }
    try:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        samplers["DeepSpeed CPU Adam"] = in_torch(DeepSpeedCPUAdam, shapes)
    except Exception as error:  # it compiles its operator here, which can fail in any way
        print(f"DeepSpeed CPU Adam is left out: {error}", file=sys.stderr)
    return samplers


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def main() -> None:
    parser = argparse.ArgumentParser(prog="ci/measure/peers optimizer", description=__doc__)
    parser.add_argument("benchmarks", help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 1000), metavar="N")
    parser.add_argument("--json", type=argparse.FileType("w"), metavar="FILE")
    arguments = parser.parse_args()

    samplers = make_samplers(arguments.benchmarks)
    seconds: dict[str, list[float]] = {name: [] for name in samplers}
    for index in range(arguments.rounds):
        for name in reversed(samplers) if index % 2 else samplers:
            seconds[name].append(samplers[name]())
            time.sleep(LONGEST_SPIN)

    print(f"{'optimizer':22}{'median step':>12}  over {BASELINE}: median [least, most]")
    for name, own in seconds.items():
        ratios = [a / b for a, b in zip(own, seconds[BASELINE], strict=True)]
        print(
            f"{name:22}{1000 * statistics.median(own):9.0f} ms  "
            f"{statistics.median(ratios):.2f} [{min(ratios):.2f}, {max(ratios):.2f}]"
        )
    if arguments.json:
        versions = {
            name: version_of(name) for name in ("torch", "timm", "jax", "optax", "deepspeed")
        }
        json.dump({"seconds": seconds, "versions": versions}, arguments.json, indent=1)


if __name__ == "__main__":
    main()
