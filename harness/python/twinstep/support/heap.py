"""The C allocator's heap, which holds the host's tensors."""

import ctypes


def trim_heap() -> None:
    """Gives its free pages back to the system. glibc keeps those that lie between live blocks."""
    ctypes.CDLL(None).malloc_trim(0)
