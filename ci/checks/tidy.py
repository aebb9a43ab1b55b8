"""Runs clang-tidy on every C++ source, or on those named, with the flags of its build.

Most of its time goes into the libraries' headers. So the sources that the build compiles together
are checked together, pasted into one file: some checks pass over a source that is only included.
A unit that was clean is not checked again until it, a header of ours in it, or a tool changes.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("harness", "optimized", "reference")
CLEAN = ROOT / "build" / "tidy"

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


@dataclass(frozen=True)
class Unit:
    sources: tuple[Path, ...]
    flags: Flags


def included_by(file: Path) -> list[Path]:
    """The files of the project and of the build that it names in an #include."""
    names = re.findall(r'^#include ["<](.+)[">]', file.read_text(), re.MULTILINE)
    folders = (file.parent, ROOT, ROOT / "optimized" / "include", ROOT / "build/cpu/generated")
    places = (folder / name for name in names for folder in folders)
    return list(dict.fromkeys(each.resolve() for each in places if each.is_file()))


def all_units() -> list[Unit]:
    left = {path for folder in FOLDERS for path in (ROOT / folder).rglob("*.cpp")}
    units = []
    for flavour in ("cpu", "cuda"):
        for entry in json.loads((ROOT / "build" / flavour / "compile_commands.json").read_text()):
            file = Path(entry["file"]).resolve()
            compiled = included_by(file) if file.parent.name == "Unity" else [file]
            if sources := tuple(each for each in compiled if each in left):
                units.append(Unit(sources, flags_of(entry["command"])))
                left -= set(sources)
    # What neither build compiles, such as a fuzzer, gets the flags of a neighbour.
    flags = {source.parent: unit.flags for unit in units for source in unit.sources}
    return units + [Unit((source,), flags[source.parent]) for source in sorted(left)]


def fingerprint(unit: Unit) -> str:
    files = list(unit.sources)
    for file in files:  # it grows as headers are found
        files += [each for each in included_by(file) if each not in files]
    # The flags name the environment's folder, which is named after its packages.
    digest = hashlib.sha256(repr(unit).encode())
    for file in (*files, Path(__file__), ROOT / ".clang-tidy", ROOT / "ci/setup/env/lint.yml"):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def findings(unit: Unit) -> str:
    lines = [
        (f"{source}:{number}", line)
        for source in unit.sources
        for number, line in enumerate(source.read_text().splitlines(keepends=True), 1)
    ]
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as pasted:
        pasted.writelines(line for _, line in lines)
        pasted.flush()
        # Highway's sources include themselves by name, so a lone source is checked in place.
        file = pasted.name if len(unit.sources) > 1 else unit.sources[0]
        words = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(file)]
        run = subprocess.run(
            [*words, "--", *unit.flags], capture_output=True, text=True, check=False
        )
    if run.returncode == 0:
        return ""
    report = run.stdout or run.stderr or f"clang-tidy exited with {run.returncode}"
    return re.sub(rf"{re.escape(pasted.name)}:(\d+)", lambda at: lines[int(at[1]) - 1][0], report)


def is_clean(unit: Unit) -> bool:
    mark = CLEAN / fingerprint(unit)
    if not mark.exists() and (report := findings(unit)):
        print(report, flush=True)
        return False
    mark.touch()
    return True


def main() -> int:
    named = {Path(name).resolve() for name in sys.argv[1:]}
    units = [unit for unit in all_units() if not named or named.intersection(unit.sources)]
    if unknown := named.difference(*(unit.sources for unit in units)):
        sys.exit(f"clang-tidy: {min(unknown)} is no C++ source of the project")
    units.sort(key=lambda unit: -len(unit.sources))  # so that the workers finish together
    CLEAN.mkdir(exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(is_clean, units))
    sources = sum(len(unit.sources) for unit in units)
    print(f"clang-tidy: {sum(clean)} of {len(units)} units, with {sources} sources, are clean")
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
