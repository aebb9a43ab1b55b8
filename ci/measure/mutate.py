"""Usage: python3 ci/measure/mutate.py [--check] [MUTANTS FILE]

Plants each fault of the file (default: mutants.txt, which has the format) in optimized/, and
reports those that the regression set lets pass. Exits 1 if one of them has no explanation.

All faults go into one build, each behind a switch, and each meets only the scenarios that reach it.
--check builds nothing, and only makes sure that every fault still finds its place in the code.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

from scratch_build import ROOT, SCENARIOS, append, build, copy_of_the_tree

DECLARATION = "bool twinstep_mutant(int number);\n"
SWITCH = """
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <string>
bool twinstep_mutant(int number) {
  static const int chosen = std::atoi(std::getenv("TWINSTEP_MUTANT"));
  static const char* reached = std::getenv("TWINSTEP_REACHED");
  static std::atomic<bool> noted[4096];
  if (reached != nullptr && !noted[number] && !noted[number].exchange(true)) {
    std::ofstream(std::string(reached) + "/" + std::to_string(number));
  }
  return number == chosen;
}
"""
SECONDS = 300  # a run that takes longer has hung


@dataclass
class Mutant:
    number: int
    file: Path
    start: int  # where the right code begins in the file
    right: str
    wrong: str
    text: str
    explanation: str = ""

    def switched(self) -> str:
        test = f"::twinstep_mutant({self.number})"
        if self.right.endswith(";"):
            return f"{{ if ({test}) {{ {self.wrong} }} else {{ {self.right} }} }}"
        return f"({test} ? ({self.wrong}) : ({self.right}))"


def locate(number: int, file: Path, line: str) -> Mutant:
    """Any run of white space matches any other, so that reformatting the code does no harm."""
    parts = re.fullmatch(r"(.*)«(.+?)→(.*)»(.*)", line)
    if parts is None:
        sys.exit(f"{file}: write the fault as BEFORE«RIGHT → WRONG»AFTER: {line}")
    before, right, after = (r"\s*".join(map(re.escape, parts[i].split())) for i in (1, 2, 4))
    found = list(re.finditer(rf"{before}\s*({right})\s*{after}", (ROOT / file).read_text()))
    if len(found) != 1:
        sys.exit(f"{file}: {len(found)} places match, and one should: {line}")
    return Mutant(number, file, found[0].start(1), found[0][1], parts[3].strip(), line)


def read_mutants(listing: Path) -> list[Mutant]:
    mutants: list[Mutant] = []
    file = Path()
    for line in map(str.strip, listing.read_text(encoding="utf-8").splitlines()):
        if line.startswith("optimized/"):
            file = Path(line)
        elif line.startswith("survives:"):
            mutants[-1].explanation = line.removeprefix("survives:").strip()
        elif line and not line.startswith("#"):
            mutants.append(locate(len(mutants), file, line))
    return mutants


def plant(mutants: list[Mutant], tree: Path) -> None:
    for file in {each.file for each in mutants}:
        code = (tree / file).read_text()
        end = len(code)
        own = [each for each in mutants if each.file == file]
        for mutant in sorted(own, key=lambda each: -each.start):
            stop = mutant.start + len(mutant.right)
            if stop > end:
                sys.exit(f"{file}: overlaps another fault: {mutant.text}")
            code, end = code[: mutant.start] + mutant.switched() + code[stop:], mutant.start
        (tree / file).write_text(DECLARATION + code)
    append(tree / "optimized" / "parts.cpp", SWITCH)
    # A fault may well leave a variable unused, or mix signs.
    for target in ("twinstep_simd", "twinstep_optimized", "twinstep_emulated"):
        append(tree / "CMakeLists.txt", f"target_compile_options({target} PRIVATE -w)\n")


def passes(program: Path, scenarios: list[Path], mutant: int, reached: str | None = None) -> bool:
    switches = {"TWINSTEP_MUTANT": str(mutant), "OMP_WAIT_POLICY": "passive"}
    if reached is not None:
        switches["TWINSTEP_REACHED"] = reached
    words = [str(program), "run", *map(str, scenarios), "--min-time=0"]
    words.append("--set=zero.timeout_seconds=10")
    try:
        run = subprocess.run(words, env=os.environ | switches, capture_output=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return run.returncode == 0


def survey(program: Path, scenario: Path) -> tuple[float, Path, set[int]]:
    """Its time with every fault off, and the faults that it reaches."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        if not passes(program, [scenario], -1, folder):
            sys.exit(f"{scenario} does not pass even without a fault")
        return (
            time.monotonic() - began,
            scenario,
            {int(each.name) for each in Path(folder).iterdir()},
        )


def find_survivors(program: Path, mutants: list[Mutant]) -> list[Mutant]:
    def survives(mutant: Mutant) -> bool:
        scenarios = [scenario for _, scenario, reached in surveys if mutant.number in reached]
        # Most faults fall to the first few, and the scenarios of one run share their ranks.
        batches = (
            scenarios[begin:end] for begin, end in pairwise((0, 1, 4, 12, 28, len(SCENARIOS)))
        )
        survived = all(passes(program, batch, mutant.number) for batch in batches if batch)
        fate = f"SURVIVED {len(scenarios)} scenarios" if survived else "killed"
        print(f"{mutant.file.name}: {mutant.text}: {fate}", flush=True)
        return survived

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        surveys = sorted(pool.map(partial(survey, program), SCENARIOS))  # the quickest first
        fates = list(pool.map(survives, mutants))
    return [mutant for mutant, survived in zip(mutants, fates, strict=True) if survived]


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("listing", nargs="?", type=Path, default=ROOT / "ci/measure/mutants.txt")
    arguments = parser.parse_args()
    mutants = read_mutants(arguments.listing)
    if arguments.check:
        return 0
    with copy_of_the_tree() as tree:
        plant(mutants, tree)
        survivors = find_survivors(build(tree), mutants)
    print(f"\n{len(mutants) - len(survivors)} of {len(mutants)} faults were killed")
    for mutant in survivors:
        print(f"{mutant.file}: {mutant.text}\n  {mutant.explanation or 'NOT EXPLAINED'}")
    return 0 if all(each.explanation for each in survivors) else 1


if __name__ == "__main__":
    sys.exit(main())
