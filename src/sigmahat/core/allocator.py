"""When the C allocator keeps freed memory, and when it returns it to the system."""

import ctypes
import platform

import numpy as np

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_freed_memory() -> None:
    """glibc maps and unmaps blocks larger than any that it has freed so far, up to 32 MB, and the
    page faults can double a training step. Freeing one such block settles that for good."""
    np.empty(31 * 2**20, np.uint8)


def return_freed_memory() -> None:
    """Small results that outlive their batches keep glibc from using the gaps between them again,
    so that a pass over a stream would come to take as much memory as the stream."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
