"""Writes a safetensors file, and reads one of its own."""

import ctypes
import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_DTYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def save_arrays(arrays: Mapping[str, Any], file: Path) -> None:
    if any(hasattr(array, "detach") for array in arrays.values()):
        _save_tensors(arrays, file)
        return
    import numpy
    import safetensors.numpy

    ordered = {key: numpy.asarray(array, order="C") for key, array in arrays.items()}
    safetensors.numpy.save_file(ordered, file)


def _save_tensors(arrays: Mapping[str, Any], file: Path) -> None:
    """Without the library, since a script that is checked needs PyTorch alone."""
    import torch

    tensors = {key: torch.as_tensor(array).detach() for key, array in arrays.items()}
    # The widest first, so that each begins at a multiple of its element's size.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
    header, end = {}, 0
    for key, tensor in tensors.items():
        dtype = _DTYPES.get(str(tensor.dtype).removeprefix("torch."))
        if dtype is None:
            raise ValueError(f"{key} is {tensor.dtype}; a trace holds real floating-point tensors")
        begin, end = end, end + tensor.numel() * tensor.element_size()
        header[key] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            dense = tensor.cpu().contiguous()
            out.write(bytes_of(dense))


def bytes_of(dense: Any) -> Any:
    """The memory of a contiguous tensor on the host, for as long as that lives."""
    size = dense.numel() * dense.element_size()
    return (ctypes.c_char * size).from_address(dense.data_ptr()) if size else b""


def load_tensors(file: Path) -> dict[str, dict[str, Any]]:
    """By kind and name. They are mapped, and not read."""
    import torch

    with file.open("rb") as source:
        length = int.from_bytes(source.read(8), "little")
        header = json.loads(source.read(length))
        data = mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_COPY)
    dtypes = {code: getattr(torch, name) for name, code in _DTYPES.items()}
    kinds: dict[str, dict[str, Any]] = {}
    for key, entry in header.items():
        kind, _, name = key.partition("/")
        dtype, shape = dtypes[entry["dtype"]], entry["shape"]
        begin, count = 8 + length + entry["data_offsets"][0], math.prod(shape)
        kinds.setdefault(kind, {})[name] = (
            torch.frombuffer(data, dtype=dtype, count=count, offset=begin).view(shape)
            if count
            else torch.zeros(shape, dtype=dtype)
        )
    return kinds
