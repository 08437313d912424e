"""A training step as a CUDA graph: one launch in place of hundreds."""

import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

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

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.needs_host = device, False
        self.operations: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.namespace != "profiler":
            self.operations.append((func, tree_map_only(Tensor, Tensor.size, (args, kwargs))))
            tensors = (t for t in tree_leaves((args, kwargs, result)) if isinstance(t, Tensor))
            self.needs_host |= any(tensor.device != self._device for tensor in tensors)
            self.needs_host |= bool(_WAITING.intersection(func.tags))
            self.needs_host |= func is torch.ops.aten.lift_fresh.default  # from torch.tensor
        return result


def repeats_itself(step: Step, device: torch.device) -> bool:
    """Whether it does the same work each time, and all on the device. Takes three steps."""
    step()  # the first sets up the optimiser
    logs = _Log(device), _Log(device)
    for log in logs:
        with log:
            step()
    return not logs[1].needs_host and logs[0].operations == logs[1].operations


def recorder_for(device: torch.device) -> Recorder | None:
    """Its graphs share their scratch memory, so a step must leave its results in older tensors."""
    if device.type != "cuda":
        return None
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def record(step: Step) -> Step | None:
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            # cuBLAS and autograd set things up for the stream that they first run on.
            with torch.cuda.stream(stream):
                possible = repeats_itself(step, device) and _never_waits(step)
            torch.cuda.synchronize()
            if not possible:
                return None
            gc.collect()  # freeing an earlier fit's graph would spoil the capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                step()
        return graph.replay

    return record


def _never_waits(step: Step) -> bool:
    """Some kernels, such as those of `linalg`, wait for the GPU without saying so."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        except RuntimeError:
            return False
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return True
