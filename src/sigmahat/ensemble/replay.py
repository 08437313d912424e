"""A training step as a CUDA graph: one launch in place of hundreds."""

import gc
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.devices import gist
from sigmahat.core.torch_internals import TorchDispatchMode, tree_leaves, tree_map_only

SWITCH = "SIGMAHAT_CUDA_GRAPHS"

Step = Callable[[], None]
Recorder = Callable[[Step], Step | None]
"""Takes some trial steps, and returns None for a step that a graph would get wrong."""

_WAITING = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}


class _Log(TorchDispatchMode):
    """The operations of a step, with all that a graph would freeze."""

    def __init__(self) -> None:
        super().__init__()
        self.needs_host = False
        self.devices: set[torch.device] = set()
        self.operations: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.namespace != "profiler":
            self.operations.append((func, tree_map_only(Tensor, Tensor.size, (args, kwargs))))
            tensors = (t for t in tree_leaves((args, kwargs, result)) if isinstance(t, Tensor))
            self.devices.update(tensor.device for tensor in tensors)
            self.needs_host |= bool(_WAITING.intersection(func.tags))
            self.needs_host |= func is torch.ops.aten.lift_fresh.default  # from torch.tensor
        return result


def repeats_itself(step: Step) -> bool:
    """Whether it does the same work each time, and all on one device. Takes three steps."""
    step()  # the first sets up the optimiser
    logs = _Log(), _Log()
    for log in logs:
        with log:
            step()
    on_one_device = len(logs[1].devices) == 1 and not logs[1].needs_host
    return on_one_device and logs[0].operations == logs[1].operations


def recorder_for(device: torch.device) -> Recorder | None:
    return _Graphs(device) if device.type == "cuda" and os.environ.get(SWITCH) != "0" else None


class _Graphs:
    """They share their scratch memory, so a step must leave its results in older tensors."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._failed = device, False
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, step: Step) -> Step | None:
        if self._failed:
            return None
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            # cuBLAS and autograd set things up for the stream that they first run on.
            with torch.cuda.stream(self._stream):
                possible = repeats_itself(step) and _never_waits(step)
            torch.cuda.synchronize()
            if not possible:
                return None
            try:
                return self._captured(step)
            except RuntimeError as error:
                self._give_up(error)
        return None

    def _captured(self, step: Step) -> Step:
        gc.collect()  # freeing an earlier fit's graph would spoil the capture
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.stream(self._stream),  # a capture that fails leaves its stream current
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            step()
        graph.replay()
        torch.cuda.synchronize()
        return graph.replay

    def _give_up(self, error: RuntimeError) -> None:
        self._failed = True
        # torch's random generator refuses to draw until some capture has come to its end.
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            self._pool = torch.cuda.graph_pool_handle()
            self._captured(lambda: None)
        warnings.warn(
            f"Training goes on more slowly, without a CUDA graph, which failed: {gist(error)}. "
            f"Set {SWITCH}=0 not to try one.",
            stacklevel=2,
        )


def _never_waits(step: Step) -> bool:
    """Some kernels, such as those of `linalg`, wait for the GPU without saying so. The mode is the
    whole process's, so it only warns: an error would reach other threads."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as raised:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return not any("called a synchronizing" in str(each.message) for each in raised or ())
