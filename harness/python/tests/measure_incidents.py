"""Usage: measure_incidents.py SEED HEALTHY PLANTED [INDEX]... See ci/measure/incidents."""

import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from watched_runs import draw_healthy, draw_planted, watch_run, why_wrong


def judge_one(index, run):
    result = watch_run(run)
    if wrong := why_wrong(run, result):
        print(index, wrong, run, result["incidents"][:2], result["notices"], flush=True)
    return "planted" if run.plant else "healthy", wrong or "right"


def main():
    seed, healthy, planted, *only = map(int, sys.argv[1:])
    indices = only or range(healthy + planted)
    runs = [(draw_healthy if each < healthy else draw_planted)(seed, each) for each in indices]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = Counter(pool.map(judge_one, indices, runs))
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"{kind}: {count} {outcome}")
    return any(outcome != "right" for _, outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
