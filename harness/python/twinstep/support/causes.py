"""Says in a few words why code that we ran has raised, and what room a recording needs."""

import resource
from collections.abc import Sequence

# Copies of the weights, the gradient and the moments, the truth in fp64, and the noise runs.
_BYTES_PER_PARAMETER = 100
# A step of the trace: the weights twice, the gradients and moments, the truth and one noise run.
_DISK_BYTES_PER_PARAMETER = 44
# A sample needs its twin's process or its mirrors' files, and one matrix in fp32.
_SAMPLE_BYTES = 1 << 30
# PyTorch has no class for the host, and an oracle's process hands on only the text.
_SIGNS = ("DefaultCPUAllocator: ", "Cannot allocate memory", "out of memory", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(each in str(error) for each in _SIGNS)


def cause_of(error: BaseException) -> str:
    if is_out_of_memory(error):
        return "out of memory"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _need(sizes: Sequence[int], sampled: bool, per_parameter: int) -> str:
    """`sizes` are those of the trained tensors."""
    if sampled:
        return f"a sample needs about {(_SAMPLE_BYTES + 4 * max(sizes, default=0)) / 1e9:.1f} GB"
    return (
        f"a recording needs about {per_parameter * sum(sizes) / 1e9:.1f} GB for its "
        f"{sum(sizes):,} trained parameters"
    )


def disk_need(sizes: Sequence[int], sampled: bool) -> str:
    need = _need(sizes, sampled, _DISK_BYTES_PER_PARAMETER)
    return f"the disk is full: {need}, and more for a micro-batch's activations"


def memory_need(sizes: Sequence[int], sampled: bool) -> str:
    what = "a few layers' activations" if sampled else "a micro-batch's activations in fp64"
    need = _need(sizes, sampled, _BYTES_PER_PARAMETER)
    need = f"out of memory: beside the script's own, {need}, and {what}"
    for kind, flag in ((resource.RLIMIT_AS, "v"), (resource.RLIMIT_DATA, "d")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            return f"{need}; raise `ulimit -{flag}`, which allows {limit / 1e9:.1f} GB in all"
    return f"{need}; use a smaller model or batch, or a larger machine"
