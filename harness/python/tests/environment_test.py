"""`ci/environment`, with a stand-in for the conda tool."""

import os
import subprocess

from commands import HERE

# Like the real one, it fails if another is unpacking into the package cache.
CONDA = """#!/bin/sh -e
mkdir "$0.unpacking"
while [ "$1" != --prefix ]; do shift; done
mkdir "$2"
sleep 0.3
rmdir "$0.unpacking"
"""


def test_environments_that_are_wanted_at_once_are_installed_in_turn(tmp_path):
    conda = tmp_path / "micromamba"
    conda.write_text(CONDA)
    conda.chmod(0o755)
    variables = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "TWINSTEP_CACHE": str(tmp_path / "cache"),
    }
    installs = [
        subprocess.Popen([HERE.parents[2] / "ci" / "environment", name], env=variables)
        for name in ("cpu", "python", "cpu")
    ]
    assert [install.wait() for install in installs] == [0, 0, 0]
    assert len(list(tmp_path.glob("cache/*/.complete"))) == 2
