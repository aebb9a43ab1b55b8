"""Usage: measure_loops.py SEED CORRECT FAULTY [INDEX]... See ci/measure/loops."""

import multiprocessing
import os
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from random_loops import draw, judge, with_a_fault
from unattended import describe


def judge_one(case):
    seed, index, faulty = case
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    loop = with_a_fault(draw(seed, index)) if faulty else draw(seed, index)
    result, wrong = judge(loop)
    if wrong or (not faulty and result["verdict"] != "pass"):
        print(f"WRONG ({wrong})" if wrong else "note", index, describe(result), loop, flush=True)
    comparisons = [each for step in result.get("steps", []) for each in step.get("comparisons", [])]
    closest = max(
        (each["error"] / each["allowed"] for each in comparisons if each["allowed"]), default=0
    )
    return faulty, result["verdict"], wrong, closest


def main():
    seed, correct, faulty, *only = map(int, sys.argv[1:])
    cases = [(seed, index, index >= correct) for index in only or range(correct + faulty)]
    with ProcessPoolExecutor(
        len(os.sched_getaffinity(0)), mp_context=multiprocessing.get_context("spawn")
    ) as pool:
        outcomes = list(pool.map(judge_one, cases))
    for kind, name in ((False, "correct"), (True, "faulty")):
        own = [each for each in outcomes if each[0] == kind]
        verdicts = dict(Counter(each[1] for each in own))
        wrong = dict(Counter(each[2] for each in own if each[2]))
        print(f"{len(own)} {name} loops: {verdicts}; wrong: {wrong or 'none'}")
    passed = [each[3] for each in outcomes if not each[0] and each[1] == "pass"]
    print(f"closest pass of a correct loop: {max(passed, default=0):.2f} of an allowance")
    return any(each[2] for each in outcomes)


if __name__ == "__main__":
    sys.exit(main())
