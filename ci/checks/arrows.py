"""Checks every #include between folders: all point down LAYERS, and no folders form a cycle.

The linker cannot tell where a header holds all of the code. Tests may include anything.
The imports of the Python package are held to PYTHON_LAYERS likewise, and form no cycle of modules.
"""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path, PurePath

ROOT = Path(__file__).resolve().parents[2]

# Lowest first. A folder may use those on earlier lines, but not another on its own line.
LAYERS = [
    ["harness/io"],
    ["harness/spec"],
    ["reference", "optimized"],
    ["harness/replay"],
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
FORBIDDEN = {
    ("harness/replay", "optimized"),
    ("harness/judge", "optimized"),
    ("harness/faults", "reference"),
}
# Within twinstep/, lowest first. Its other top-level modules stand above all of these.
PYTHON_LAYERS = [
    ["verdict"],
    ["support", "data", "_site"],
    ["trace"],
    ["capture"],
    ["replay"],
    ["case", "counting"],
    ["recording"],
    ["watching", "timing"],
]

HEIGHTS = {folder: height for height, folders in enumerate(LAYERS) for folder in folders}
PYTHON_HEIGHTS = {name: height for height, names in enumerate(PYTHON_LAYERS) for name in names}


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


def imported_names(node: ast.AST, package: str) -> Iterator[str]:
    """In full, and from functions too, but not from under TYPE_CHECKING."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        node = ast.Module(node.orelse, [])
    for child in ast.iter_child_nodes(node):
        yield from imported_names(child, package)


def imports(root: Path) -> dict[str, set[str]]:
    """Each module of the Python package, with those of it that it imports."""
    top, names = root / "harness/python", {}
    for file in sorted((top / "twinstep").rglob("*.py")):
        if not file.stem.endswith(("_test", "conftest")):
            package = ".".join(file.parent.relative_to(top).parts)
            module = f"{package}.{file.stem}".removesuffix(".__init__")
            names[module] = list(imported_names(ast.parse(file.read_text()), package))
    return {
        module: {name if name in names else name.rpartition(".")[0] for name in used} & names.keys()
        for module, used in names.items()
    }


def wrong_imports(root: Path) -> Iterator[str]:
    graph, top = imports(root), len(PYTHON_LAYERS)
    layers = {module: module.removeprefix("twinstep.").partition(".")[0] for module in graph}
    for module, user in layers.items():
        if module.count(".") > 1 and user not in PYTHON_HEIGHTS:
            yield f"{module} is in no folder of PYTHON_LAYERS; add its folder"
        for other in graph[module]:
            used = layers[other]
            if user != used and PYTHON_HEIGHTS.get(used, top) >= PYTHON_HEIGHTS.get(user, top + 1):
                yield f"{module} imports {other}, and {user} may not use {used}"
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield f"a cycle of imports: {' <- '.join(error.args[1])}"


def main() -> int:
    problems = sorted({*wrong_arrows(ROOT), *cycles(ROOT), *wrong_imports(ROOT)})
    for problem in problems:
        print(f"arrows: {problem}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
