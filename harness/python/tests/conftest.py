import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
os.environ.setdefault("TWINSTEP_PROGRAM", str(ROOT / "build" / "cpu" / "twinstep"))


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace"


@pytest.fixture
def script_environment():
    """For another Python, which is to import the package and `subjects`."""
    folders = [Path(__file__).parent, Path(__file__).parents[1]]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
