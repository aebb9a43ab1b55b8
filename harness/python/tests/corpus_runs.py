"""Runs a case of the corpus by its name. Each kind gives the result as written, then broken.

`bug` is `repro` of a bug of the catalogue. `shared` checks an outside script, without and with
--broken. `stock` checks a trainer of stock_trainers.py. `loop` and `pair` check a seeded loop or
pair of loops, and then the same with the fault that the name gives.
"""

import argparse
import random
import shlex
import sys
from dataclasses import replace
from functools import partial

import loop_pairs
import pytest
import random_loops
from commands import HERE, TORCHRUN, TRAINERS
from forked import check_by_base_thoroughly, check_script, run_script
from unattended import check_function

FAULT_SIZE = 0.5  # far above any rounding, so that no verdict depends on the processor


def _catalogue_bug(program, name):
    result = program("repro", name)[1]
    repro = result["repro"]
    yield {"verdict": repro["fixed_verdict"], "first_divergence": repro["fixed_divergence"]}
    yield result | {"verdict": repro["broken_verdict"], "warnings": []}


def _script_options(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--skip", type=int)
    parser.add_argument("--reference", help="a function of the script")
    parser.add_argument("--base", help="what the base's command adds to the script's")
    parser.add_argument("--resume", help="what the resumed run's command adds")
    parser.add_argument("--launch", choices=("python", "torchrun"), help="in place of a fork")
    options, arguments = parser.parse_known_args(words)
    return {key: value for key, value in vars(options).items() if value is not None}, arguments


def _check(program, script, words):
    options, arguments = _script_options(words)
    head = [str(script), *arguments]
    if "reference" in options:
        options["reference"] = f"{script}:{options['reference']}"
    if launch := options.pop("launch", None):
        command = [*(TORCHRUN if launch == "torchrun" else [sys.executable]), *head]
        for key in options.keys() & {"base", "resume"}:
            options[key] = shlex.join([*command, *options[key].split()])
        flags = [word for key, value in options.items() for word in (f"--{key}", value)]
        return program("check", *flags, "--", *command)[1]
    if "base" in options:
        base = [*head, *options.pop("base").split()]
        return check_by_base_thoroughly(
            partial(run_script, head), partial(run_script, base), **options
        )
    return check_script(*head, **options)


def _shared_trainer(program, file, *words):
    if not TRAINERS.exists():
        pytest.skip("needs the shared trainers")
    yield _check(program, TRAINERS / file, words)
    yield _check(program, TRAINERS / file, [*words, "--broken"])


def _stock_trainer(program, *words):
    yield _check(program, HERE / "stock_trainers.py", words)


def _loop(_, seed, index, fault):
    loop = random_loops.draw(seed, index)
    for form in (loop, random_loops.plant(loop, fault, FAULT_SIZE)):
        yield check_function(random_loops.Training(form), skip=loop.skip)


def _pair(_, seed, index, fault):
    head, base = loop_pairs.random_pair(random.Random(f"{seed}/{index}"), faulty=False)
    for form in (head, replace(head, fault=fault)):
        yield loop_pairs.check_pair_thoroughly(form, base)


KINDS = {
    "bug": _catalogue_bug,
    "shared": _shared_trainer,
    "stock": _stock_trainer,
    "loop": _loop,
    "pair": _pair,
}


def run_case(case, program):
    """One result, or two if the case has a broken form."""
    kind, *words = shlex.split(case.name)
    results = KINDS[kind](program, *words)
    return [next(results) for _ in range(1 + case.has_broken_form)]
