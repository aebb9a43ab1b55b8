"""Chooses the library that computes PyTorch's fp32 matrix products on the CPU.

As a program, it prints that library's name, or nothing if this processor rules it out.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch

LIBRARIES = {"mkl": "MKL", "openblas": "OpenBLAS", "onednn": "oneDNN"}
FP32_ERROR = 1e-5  # relative; fp32 gives about 3e-7, tf32 3e-4 and bf16 2e-3


class UnsuitableError(Exception):
    """On this processor the library would not be used, or would do cheaper work than fp32."""


def product_error() -> float:
    """The largest relative error among the products of a linear layer and of attention."""
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 2, 512, 512, generator=generator)
    pairs = [(a[0], b[0]), (a[0], b[0].T), (a[0].T, b[0]), (a, b.mT)]
    truths = [x.double() @ y.double() for x, y in pairs]
    return max(
        float((x @ y - truth).norm() / truth.norm())
        for (x, y), truth in zip(pairs, truths, strict=True)
    )


def products_reach_onednn() -> bool:
    """Only its log tells, which goes to file descriptor 1."""
    with tempfile.TemporaryFile() as log:
        stdout = os.dup(1)
        os.dup2(log.fileno(), 1)
        try:
            with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
                torch.ones(512, 512) @ torch.ones(512, 512)
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        log.seek(0)
        return b",matmul," in log.read()


def use_library(library: str) -> str:
    """Returns its name, with PyTorch's version."""
    if library == "onednn":
        # This only allows bf16. Without AMX, oneDNN takes the products and keeps them in fp32.
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        if not products_reach_onednn():
            raise UnsuitableError("PyTorch does not give it fp32 products on this processor")
    else:
        built_on_mkl = torch.backends.mkl.is_available()
        loaded = f"lib{library}" in Path("/proc/self/maps").read_text()
        if not loaded or built_on_mkl != (library == "mkl"):
            raise SystemExit(f"this PyTorch is not built on {LIBRARIES[library]}")
    if (error := product_error()) > FP32_ERROR:
        raise UnsuitableError(f"its products are not fp32 here: their error is {error:.1g}")
    return f"{LIBRARIES[library]} (PyTorch {torch.__version__})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    library = parser.parse_args().library
    try:
        print(use_library(library))
    except UnsuitableError as reason:
        print(f"peers: {LIBRARIES[library]} is left out, since {reason}", file=sys.stderr)


if __name__ == "__main__":
    main()
