"""Usage: bundle.py FOLDER

Builds the program, and installs it there with the libraries that it loads and their licences.
"""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
# MKL loads these by their names, for the processor that it finds. So the bundling cannot be left to
# `auditwheel repair`, which sees only what is linked, and never bundles a C++ runtime.
MKL_KERNELS = re.compile(r"libmkl_(def|mc\d|avx\d+|vml_\w+)\.so\.\d+")


def output_of(*words: object) -> str:
    return subprocess.check_output(list(map(str, words)), text=True).strip()


def provide_conda_tool(folder: Path) -> None:
    """conda-forge has the compiler and the CPU's LibTorch, so the system needs neither."""
    if any(map(shutil.which, ("micromamba", "mamba", "conda"))):
        return
    import rattler

    async def install() -> None:
        packages = await rattler.solve(
            ["conda-forge"], ["micromamba"], virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(packages, folder, show_progress=False)

    asyncio.run(install())
    os.environ["PATH"] += f":{folder / 'bin'}"


def libraries_of(program: Path, prefix: Path) -> list[Path]:
    linked = re.findall(r"=> (.+) \(0x", output_of("ldd", program))
    ours = [Path(each) for each in linked if Path(each).resolve().is_relative_to(prefix.resolve())]
    ours.append(prefix / "lib/libomp.so")  # ldd lists it only as libgomp, its other name
    return ours + [each for each in (prefix / "lib").iterdir() if MKL_KERNELS.fullmatch(each.name)]


def copy_licences(libraries: list[Path], prefix: Path, folder: Path) -> None:
    """Of each package that a library is from: its licence's name, and the texts that it has."""
    files = {str(each.resolve().relative_to(prefix.resolve())) for each in libraries}
    packages = [json.loads(each.read_bytes()) for each in (prefix / "conda-meta").glob("*.json")]
    folder.mkdir()
    lines = []
    for package in packages:
        if files.isdisjoint(package["files"]):
            continue
        lines.append(f"{package['name']} {package['version']}: {package['license']}\n")
        texts = Path(package["link"]["source"], "info", "licenses")
        if texts.is_dir():
            shutil.copytree(texts, folder / package["name"])
    (folder / "packages.txt").write_text("".join(sorted(lines)))


def main() -> None:
    folder = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        provide_conda_tool(Path(scratch))
        isolation = {"PYTHONPATH": os.environ.pop("PYTHONPATH", "")}  # pip's; it would break conda
        subprocess.run([ROOT / "ci/build", "cpu", "twinstep"], check=True)
        prefix = Path(output_of(ROOT / "ci/environment", "cpu"))
        os.environ.update(isolation)
    install = ["--install", ROOT / "build/cpu", "--component", "program", "--strip"]
    output_of(prefix / "bin/cmake", *install, "--prefix", folder)

    program = folder / "bin/twinstep"
    libraries = libraries_of(program, prefix)
    (folder / "lib").mkdir()
    for library in libraries:
        copy = shutil.copy(library, folder / "lib" / library.name)
        if not library.name.startswith("libmkl"):  # whose licence allows no change
            output_of(prefix / "bin/x86_64-conda-linux-gnu-strip", "--strip-unneeded", copy)
    # RPATH and not RUNPATH, which would lose to another PyTorch on LD_LIBRARY_PATH.
    output_of("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", program)
    copy_licences(libraries, prefix, folder / "licences")


if __name__ == "__main__":
    main()
