"""Runs clang-tidy on every C++ source, or on those named, with the flags of its build."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("harness", "optimized", "reference", "scenarios")

Flags = tuple[str, ...]


def flags_of(command: str) -> Flags:
    """What clang needs to read the file as GCC does, without GCC's precompiled header."""
    compiler, *words = shlex.split(command)
    toolchain = Path(compiler).parent.parent
    triple = Path(compiler).name.removesuffix("-g++")
    flags = [
        f"--target={triple}",
        f"--gcc-toolchain={toolchain}",
        f"--sysroot={toolchain / triple / 'sysroot'}",
    ]
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word == "-isystem":
            flags += [word, following]
        elif word.startswith(("-I", "-D", "-std=", "-fopenmp")):
            flags.append(word)
    return tuple(flags)


def flags_by_source() -> dict[Path, Flags]:
    known: dict[Path, Flags] = {}
    for flavour in ("cuda", "cpu"):  # the later one wins
        for entry in json.loads((ROOT / "build" / flavour / "compile_commands.json").read_text()):
            if entry["file"].endswith(".cpp"):
                known[Path(entry["file"]).resolve()] = flags_of(entry["command"])
    return known


def main() -> int:
    known = flags_by_source()
    sources = [Path(name).resolve() for name in sys.argv[1:]]
    sources = sources or [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.cpp")]

    def tidy(source: Path) -> bool:
        # What neither build compiles, such as a fuzzer, gets the flags of a neighbour.
        neighbours = (flags for path, flags in known.items() if path.parent == source.parent)
        flags = known.get(source) or next(neighbours)
        run = subprocess.run(
            ["clang-tidy", "--quiet", source, "--", *flags],
            capture_output=True,
            text=True,
            check=False,
        )
        if run.returncode != 0:
            print(run.stdout or run.stderr, flush=True)
        return run.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(tidy, sorted(sources)))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} sources are clean")
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
