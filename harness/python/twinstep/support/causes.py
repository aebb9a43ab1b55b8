"""Says in a few words why code that we ran has raised, and what memory a recording needs."""

import resource

# Copies of the weights, the gradient and the moments, the truth in fp64, and the noise runs.
_BYTES_PER_PARAMETER = 100
# PyTorch has no class for the host, and an oracle's process hands on only the text.
_SIGNS = ("DefaultCPUAllocator: ", "Cannot allocate memory", "out of memory", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(each in str(error) for each in _SIGNS)


def cause_of(error: BaseException) -> str:
    if is_out_of_memory(error):
        return "out of memory"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def memory_need(parameters: int) -> str:
    """For that many trained parameters."""
    need = (
        f"out of memory: beside the script's own, a recording needs about "
        f"{_BYTES_PER_PARAMETER * parameters / 1e9:.1f} GB for its {parameters:,} trained "
        "parameters, and a micro-batch's activations in fp64"
    )
    for kind, flag in ((resource.RLIMIT_AS, "v"), (resource.RLIMIT_DATA, "d")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            return f"{need}; raise `ulimit -{flag}`, which allows {limit / 1e9:.1f} GB in all"
    return f"{need}; use a smaller model or batch, or a larger machine"
