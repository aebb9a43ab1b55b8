"""Checks every #include between folders: all point down LAYERS, and no folders form a cycle.

The linker cannot tell where a header holds all of the code. Tests may include anything.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PurePath

ROOT = Path(__file__).resolve().parents[2]

# Lowest first. A folder may use those on earlier lines, but not another on its own line.
LAYERS = [
    ["harness/io"],
    ["harness/spec"],
    ["reference", "optimized"],
    ["harness/judge", "harness/faults"],
    ["harness/input"],
    ["harness/timing"],
    ["harness/result"],
    ["harness/ranks"],
    ["harness/workflows"],
    ["harness/cli"],
    ["harness/testing"],
]
# The judge must not learn the truth from what it judges.
FORBIDDEN = {("harness/judge", "optimized"), ("harness/faults", "reference")}

HEIGHTS = {folder: height for height, folders in enumerate(LAYERS) for folder in folders}


def includes(root: Path) -> Iterator[tuple[PurePath, PurePath]]:
    """Pairs of a source and a header of the project that it includes."""
    for top in ("harness", "optimized", "reference"):
        for file in sorted((root / top).rglob("*")):
            is_test = file.stem.endswith(("_test", "_bench", "_fuzz"))
            if file.suffix not in (".h", ".cpp", ".cu", ".cuh") or is_test:
                continue
            source = file.relative_to(root)
            yield source, source  # so that a folder with no includes is seen too
            for header in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE):
                yield source, PurePath(header)


def layer_of(file: PurePath) -> str | None:
    return next((folder for folder in HEIGHTS if file.is_relative_to(folder)), None)


def wrong_arrows(root: Path) -> Iterator[str]:
    for source, header in includes(root):
        user, used = layer_of(source), layer_of(header)
        if user is None or used is None:
            yield f"{header if user else source} is in no folder of LAYERS; add its folder"
        elif user != used and (HEIGHTS[used] >= HEIGHTS[user] or (user, used) in FORBIDDEN):
            yield f"{source} includes {header}, and {user} may not use {used}"


def cycles(root: Path) -> Iterator[str]:
    """Among the files and subfolders of each folder, at every depth."""
    uses: dict[PurePath, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for source, header in includes(root):
        for depth, (user, used) in enumerate(zip(source.parts, header.parts, strict=False)):
            if user != used:
                uses[PurePath(*source.parts[:depth])][user].add(used)
                break
    for folder, graph in uses.items():
        if not folder.parts:
            continue  # the trainers stand between folders of harness/, as LAYERS says
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            yield f"a cycle in {folder}/: {' <- '.join(error.args[1])}"


def main() -> int:
    problems = sorted({*wrong_arrows(ROOT), *cycles(ROOT)})
    for problem in problems:
        print(f"arrows: {problem}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
