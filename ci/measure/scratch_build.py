"""An edited copy of the working tree, built in a temporary folder."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SCENARIOS = sorted((ROOT / "scenarios" / "regression").rglob("*.toml"))


@contextmanager
def copy_of_the_tree() -> Iterator[Path]:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            if (ROOT / name).is_file():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, Path(folder, name))
        yield Path(folder)


def append(file: Path, text: str) -> None:
    file.write_text(file.read_text() + text)


def build(tree: Path) -> Path:
    """Returns the program."""
    subprocess.run([tree / "ci" / "build", "cpu", "twinstep"], check=True)
    return tree / "build" / "cpu" / "twinstep"
