"""`check`, with or without a base, on functions that run in forked processes.

They are forked from a server that has imported PyTorch, which saves a start of Python for each run.
The functions must be picklable.
"""

import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from unattended import OPTIONS

import twinstep
from twinstep.attach import attach
from twinstep.replay import pristine

os.environ["DS_ACCELERATOR"] = "cpu"
_PRELOADED = [
    *("forked", "deepspeed", "transformers.models.llama.modeling_llama"),
    *("transformers.trainer", "peft"),
    *(f"torch.distributed.{each}" for each in ("fsdp", "pipelining", "tensor.parallel")),
]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(_PRELOADED)


def _halt():
    if dist.is_initialized():
        dist.barrier()
    os._exit(0)


def _rank(rank, ranks, store, program, work):
    torch.set_num_threads(1)
    torch.seed()  # as in a new process; a fork has its server's states
    numpy.random.seed()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TWINSTEP_PROGRAM": program}
    if ranks > 1:
        os.environ |= {"WORLD_SIZE": str(ranks), "RANK": str(rank), "LOCAL_RANK": str(rank)}
        dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    work()
    _halt()


def run_ranks(work, ranks):
    """Whether all of them ended well."""
    with tempfile.TemporaryDirectory() as folder:
        given = (ranks, Path(folder, "store").as_uri(), os.environ["TWINSTEP_PROGRAM"], work)
        processes = [_CONTEXT.Process(target=_rank, args=(rank, *given)) for rank in range(ranks)]
        for each in processes:
            each.start()
        for each in processes:
            each.join(300)
            each.kill()
    return all(each.exitcode == 0 for each in processes)


def _fork_clean_process():
    """For the pristine oracle, before the script can patch anything."""
    ours, theirs = multiprocessing.Pipe()
    if os.fork() == 0:
        ours.close()
        pristine.serve(theirs.fileno())
        os._exit(0)
    theirs.close()
    pristine._worker = cache(lambda *_: ours)


def _train_attached(given, train):
    def report(event, text=""):
        with Path(given["scratch"], "events").open("a") as events:
            print(json.dumps([event, text]), file=events)
        if event in ("error", "unsampled"):
            os._exit(1)

    _fork_clean_process()
    session = attach(given, report, _halt)
    train()
    session.end()


def _record(train, ranks, given):
    """Why it failed; empty if it did not."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "events")
        file.touch()
        ended = run_ranks(partial(_train_attached, given | {"scratch": scratch}, train), ranks)
        events = dict(json.loads(each) for each in reversed(file.read_text().splitlines()))
    outcome = "it crashed" if not ended else "" if "recorded" in events else "no step"
    return events.get("error") or events.get("unsampled") or outcome


def _result(trace, failure):
    return {"verdict": "error", "reason": failure} if failure else twinstep.check(trace)


def check_ranks(train, ranks, **given):
    with tempfile.TemporaryDirectory() as folder:
        return _result(folder, _record(train, ranks, OPTIONS | {"trace": folder} | given))


def run_script(words):
    sys.argv = list(map(str, words))
    runpy.run_path(sys.argv[0], run_name="__main__")


def check_script(*words, **given):
    """A script that starts no process."""
    return check_ranks(partial(run_script, words), 1, **given)


def check_by_base(head, base, ranks=1, base_ranks=1, runs=3, **given):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as handover:
        given = OPTIONS | {"trace": folder, "handover": handover, "against": "base"} | given
        record_base = partial(_record, base, base_ranks)
        failure = _record(head, ranks, given)
        for run in range(runs):
            failure = failure or record_base(given | {"base_run": run})
        return _result(folder, failure)


def check_by_base_thoroughly(head, base, **given):
    """As the program does, it runs base more often before it believes a narrow failure."""
    result = check_by_base(head, base, **given)
    found = result.get("first_divergence") or {}
    near = found.get("error") and found["error"] < 10 * found["allowed"]
    return check_by_base(head, base, runs=6, **given) if near else result


def check_resume(unbroken, resumed, ranks=1, **given):
    with tempfile.TemporaryDirectory() as folder:
        stages = ["start", "data", "gradient", "update", "counters"]
        given = (
            OPTIONS | {"trace": folder, "against": "resume", "steps": 8, "require": stages} | given
        )
        failure = _record(unbroken, ranks, given)
        again = given | {"trace": f"{folder}/resumed", "skip": 0}
        return _result(folder, failure or _record(resumed, ranks, again))
