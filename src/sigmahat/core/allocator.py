"""Keep the C allocator from returning each batch's memory to the system."""

import numpy as np


def reuse_freed_memory() -> None:
    """glibc maps and unmaps blocks larger than any that it has freed so far, up to 32 MB, and the
    page faults can double a training step. Freeing one such block settles that for good."""
    np.empty(31 * 2**20, np.uint8)
