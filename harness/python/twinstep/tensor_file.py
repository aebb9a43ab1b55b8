"""Writes a safetensors file."""

import ctypes
import json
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
            if size := dense.numel() * dense.element_size():
                out.write((ctypes.c_char * size).from_address(dense.data_ptr()))
