"""Judges seeded training loops; see ci/measure/loops."""

import argparse
import multiprocessing
import os
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
import transformers
from random_loops import (
    check_loop,
    draw_sampled,
    draw_varied,
    known_limit,
    on_gpu,
    stage_of,
    why_wrong,
    with_a_fault,
)
from unattended import describe

VERDICTS = ("fail", "pass", "incomplete", "error", "unsampled")


class Outcome(NamedTuple):
    fault: str
    size: float  # the fault's real one
    verdict: str
    wrong: str
    closest: float  # the largest share of an allowance that an error took


def judge_one(options, index):
    seed, faulty = options.seed, index >= options.correct
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    if options.sampled:
        loop = draw_sampled(seed, index, faulty)
    else:
        loop = with_a_fault(draw_varied(seed, index)) if faulty else draw_varied(seed, index)
    if options.gpu:
        loop = on_gpu(loop)
    try:
        result, size = check_loop(loop)
        wrong = why_wrong(loop, result, size)
    except Exception:  # the other loops are still worth judging
        result, size, wrong = {"verdict": "error", "reason": traceback.format_exc()}, 0, "raised"
    label = f"WRONG ({wrong})" if wrong else "note"
    if faulty and result["verdict"] != "fail":
        resolution = (result.get("resolution") or {}).get(stage_of(loop.fault))
        stated = "none" if resolution is None else f"{resolution:.2g}"
        missed = f"missed {loop.fault} of size {size:.2g}, resolution {stated}:"
        if limit := known_limit(loop, result, size):
            label = f"limit ({limit})"
        print(label, index, missed, describe(result), loop, flush=True)
    elif not faulty and (wrong or result["verdict"] != "pass"):
        print(label, index, describe(result), loop, flush=True)
    causes = {each["cause"] for each in result.get("warnings", [])}
    if causes and not faulty:
        print("warned", index, *sorted(map(str, causes)), loop, flush=True)
    comparisons = [each for step in result.get("steps", []) for each in step.get("comparisons", [])]
    closest = max(
        (each["error"] / each["allowed"] for each in comparisons if each["allowed"]), default=0
    )
    return Outcome(loop.fault, size, result["verdict"], wrong, closest)


def print_faults(outcomes):
    """The last column counts again those whose fault rounded away, or hit only zeros."""
    print(f"{'fault':26}", *(f"{name:>10}" for name in (*VERDICTS, "no effect")))
    for fault in sorted({outcome.fault for outcome in outcomes}):
        own = [outcome for outcome in outcomes if outcome.fault == fault]
        counts = [sum(outcome.verdict == verdict for outcome in own) for verdict in VERDICTS]
        counts.append(sum(outcome.size == 0 for outcome in own))
        print(f"{fault:26}", *(f"{count:10}" for count in counts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sampled", action="store_true")
    parser.add_argument("--gpu", action="store_true")
    for name in ("seed", "correct", "faulty"):
        parser.add_argument(name, type=int)
    parser.add_argument("only", type=int, nargs="*")
    options = parser.parse_args()
    indices = options.only or range(options.correct + options.faulty)
    with ProcessPoolExecutor(
        len(os.sched_getaffinity(0)), mp_context=multiprocessing.get_context("spawn")
    ) as pool:
        outcomes = list(pool.map(partial(judge_one, options), indices))
    if planted := [each for each in outcomes if each.fault]:
        print_faults(planted)
    sound = [each for each in outcomes if not each.fault]
    for own, name in ((sound, "correct"), (planted, "faulty")):
        verdicts = dict(Counter(each.verdict for each in own))
        wrong = dict(Counter(each.wrong for each in own if each.wrong))
        print(f"{len(own)} {name} loops: {verdicts}; wrong: {wrong or 'none'}")
    passed = [each.closest for each in sound if each.verdict == "pass"]
    print(f"closest pass of a correct loop: {max(passed, default=0):.2f} of an allowance")
    return any(each.wrong for each in outcomes)


if __name__ == "__main__":
    sys.exit(main())
