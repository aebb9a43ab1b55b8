"""Usage: python3 ci/measure/coverage.py

Prints the lines of optimized/ that the regression set does not run, and the share that it does.
"""

import json
import subprocess
from collections import defaultdict
from pathlib import Path

from scratch_build import ROOT, SCENARIOS, append, build, copy_of_the_tree

# Inlining would blur the lines, but Highway's kernels are too slow without it.
INSTRUMENT = """
target_compile_options(twinstep_simd PRIVATE --coverage -fprofile-update=atomic)
foreach(target twinstep_optimized twinstep_public)
  target_compile_options(${target} PRIVATE --coverage -fprofile-update=atomic -O0)
  set_target_properties(${target} PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
endforeach()
target_link_options(twinstep_optimized INTERFACE --coverage)
"""
# Ranks leave through quick_exit, where gcov does not write its counters by itself.
WRITE_AT_EXIT = """
#include <cstdlib>
extern "C" void __gcov_dump();
[[maybe_unused]] static const int kWritesCounters = std::at_quick_exit(__gcov_dump);
"""
LIBRARY = Path("optimized/public")  # for users' own loops; it is not linked into the program


def lines_run(tree: Path) -> dict[Path, dict[int, bool]]:
    """A line counts as run if any of its instances, in a template or a SIMD target, was."""
    prefix = subprocess.check_output([ROOT / "ci" / "environment", "cpu"], text=True).strip()
    gcov = next(Path(prefix, "bin").glob("*-gcov"), Path("gcov"))
    folder = tree / "build" / "cpu"
    lines: dict[Path, dict[int, bool]] = defaultdict(lambda: defaultdict(bool))
    for notes in folder.rglob("*.gcno"):
        words = [str(gcov), "--json-format", "--stdout", str(notes)]
        report = subprocess.run(words, cwd=folder, capture_output=True, check=True).stdout
        for file in json.loads(report)["files"]:
            path = (folder / file["file"]).resolve()
            if path.is_relative_to(tree / "optimized"):
                for line in file["lines"]:
                    lines[path.relative_to(tree)][line["line_number"]] |= line["count"] > 0
    return lines


def share(files: list[dict[int, bool]]) -> str:
    run, total = sum(sum(each.values()) for each in files), sum(map(len, files))
    return f"{run} of {total} lines ({run / total:.1%})"


def main() -> None:
    with copy_of_the_tree() as tree:
        append(tree / "optimized" / "CMakeLists.txt", INSTRUMENT)
        append(tree / "optimized" / "parts.cpp", WRITE_AT_EXIT)
        program = build(tree)
        subprocess.run([tree / "ci" / "build", "cpu", "twinstep_public"], check=True)
        subprocess.run([program, "run", "--min-time", "0", *SCENARIOS], check=True)
        lines = lines_run(tree.resolve())
    trainer = {file: run for file, run in lines.items() if not file.is_relative_to(LIBRARY)}
    for file, run in sorted(trainer.items()):
        if missed := [str(number) for number in sorted(run) if not run[number]]:
            print(f"{file}: {' '.join(missed)}")
    print(f"the trainer: {share(list(trainer.values()))}")
    print(f"with {LIBRARY}, which no scenario can reach: {share(list(lines.values()))}")


if __name__ == "__main__":
    main()
