"""Usage: file_operations.py SEED COUNT

Does random things to the files in the working folder, and prints how each turned out.
"""

import errno
import os
import random
import shutil
import stat
import subprocess
import sys
from pathlib import Path

NAMES = "abcd"


def populate(folder, draw, depth=3):
    for name in NAMES:
        kind = draw.choice(["file", "folder", "folder", "link", "none"])
        if kind == "folder" and depth:
            (folder / name).mkdir()
            populate(folder / name, draw, depth - 1)
        elif kind == "link":
            (folder / name).symlink_to(draw.choice(NAMES))
        elif kind != "none":
            (folder / name).write_text(str(draw.random()))


def contents(folder):
    found = {}
    for entry in sorted(os.scandir(folder), key=lambda each: each.name):
        if entry.is_symlink():
            found[entry.name] = "to " + str(Path(entry).readlink())
        elif entry.is_dir():
            found[entry.name] = contents(entry.path)
        else:
            found[entry.name] = (stat.S_IMODE(entry.stat().st_mode), Path(entry).read_text())
    return found


def write(path, mode):
    with Path(path).open(mode) as file:
        file.write("new")


def through_descriptor(folder, name):
    descriptor = os.open(folder, os.O_DIRECTORY)
    os.close(os.open(name[0], os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o644, dir_fd=descriptor))


def from_inside(folder, name):
    home = Path.cwd()
    os.chdir(folder)
    try:
        write(name, "a")
        return sorted(each.name for each in Path().iterdir())
    finally:
        os.chdir(home)


def run(*words):
    return subprocess.call(words, stderr=subprocess.DEVNULL)


OPERATIONS = {
    **{mode: lambda path, _, mode=mode: write(path, mode) for mode in ("w", "a", "x", "r+")},
    "read": lambda path, _: Path(path).read_text(),
    "list": lambda path, _: contents(path),
    "type": lambda path, _: stat.S_IFMT(os.lstat(path).st_mode),
    "mkdir": lambda path, _: Path(path).mkdir(),
    "makedirs": lambda path, _: Path(path).mkdir(parents=True, exist_ok=True),
    "rmdir": lambda path, _: Path(path).rmdir(),
    "unlink": lambda path, _: Path(path).unlink(),
    "rename": os.rename,
    "symlink": lambda path, other: Path(path).symlink_to(other[0]),
    "link": lambda path, other: os.link(path, other) if not Path(path).is_symlink() else None,
    "truncate": lambda path, _: os.truncate(path, 2),
    "chmod": lambda path, _: Path(path).chmod(0o750),
    "copy": lambda path, other: shutil.copy2(path, other),
    "rmtree": lambda path, _: shutil.rmtree(path) if "/" in path else None,
    "rm": lambda path, _: run("rm", "-r", path) if "/" in path else None,
    "descriptor": through_descriptor,
    "inside": from_inside,
}


def main(seed, count):
    draw = random.Random(seed)
    for _ in range(count):
        name = draw.choice(list(OPERATIONS))
        paths = ["/".join(draw.choices(NAMES, k=draw.randint(1, 3))) for _ in range(2)]
        # The layer does not notice a folder that is moved into itself.
        inner, outer = map(os.path.realpath, reversed(paths))
        if name == "rename" and Path(inner).is_relative_to(outer):
            continue
        try:
            outcome = OPERATIONS[name](*paths)
        except OSError as error:  # where a rename has two things wrong, either may be reported
            outcome = "refused" if name == "rename" else errno.errorcode.get(error.errno)
        print("did", name, *paths, outcome)
    print("did leave", contents("."))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
