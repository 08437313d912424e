"""A stand-in for two NVIDIA GPUs and Apple's, so that the code for them runs on any machine.

The arithmetic is the CPU's. Each storage is told which device it lives on (`tensors.py`), and an
operation that the device would refuse is refused (`rules.py`). `runtime.py` answers for
`torch.cuda`. It can't show kernels, speed, memory, races between streams or a real capture, and
random draws come from the CPU's generator.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch

from stand_in.runtime import Runtime
from stand_in.tensors import Devices


@contextmanager
def standing_in():
    """For this thread. A broken rule is an error even if a fallback swallowed it."""
    runtime = Runtime()
    with ExitStack() as patches:
        for owner, name, value in runtime.replacements():
            patches.enter_context(patch.object(owner, name, value))
        with Devices(runtime):
            yield runtime
    assert not runtime.faults, "\n".join(dict.fromkeys(runtime.faults))


@contextmanager
def a_gpu():
    """A real one where there is one. It is not the current one, if there are several."""
    with nullcontext() if torch.cuda.is_available() else standing_in():
        yield torch.device("cuda", torch.cuda.device_count() - 1)
