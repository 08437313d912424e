"""What `torch.cuda` and `torch.mps` answer, and a CUDA graph as a frozen list of operations."""

import gc
import os
import traceback
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch  # noqa: F401 (these look at the real hardware as they load)
import torch
import torch._dynamo
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

import sigmahat
from stand_in.tensors import tensors_in

_PACKAGE = str(Path(sigmahat.__file__).parent)
MEMORY = 8 * 2**30


class Runtime:
    def __init__(self):
        self.faults, self.graphs = [], []
        self.current, self.started, self.sync_mode, self.capturing = 0, False, 0, False
        self.driver_error = None
        """Set it, and the GPUs are still counted, as through NVML, but CUDA does not start."""

    def refuse(self, text, kind=RuntimeError):
        self.faults.append(f"{text}, at {_caller()}")
        raise kind(text)

    def note_rounding(self, name):
        if (caller := _caller()).startswith(_PACKAGE):
            self.faults.append(f"{name} in TF32, at {caller}")

    def numbered(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type == "cuda":
            self.start()
        if device.index is None and device.type in ("cuda", "mps"):
            return torch.device(device.type, self.current if device.type == "cuda" else 0)
        return device

    def count(self):
        return 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else 2

    def start(self):
        if self.driver_error or not self.count():
            raise RuntimeError(self.driver_error or "No CUDA GPUs are available")
        self.started = True

    def wait(self):
        """The host waits for the GPU."""
        if self.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.sync_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)

    def _set_device(self, device):
        self.current = self.numbered(device).index

    @contextmanager
    def _on(self, device):
        before = self.current
        self._set_device(device)
        try:
            yield
        finally:
            self.current = before

    def _properties(self, device="cuda"):
        uuid = f"GPU-{self.numbered(device).index}"
        return SimpleNamespace(name="Stand-in", uuid=uuid, total_memory=MEMORY, major=9, minor=0)

    @contextmanager
    def _capture(self, graph, *_, **__):
        self.capturing = True
        try:
            with graph:
                yield
        finally:
            self.capturing = False
        self.graphs.append(graph)

    def replacements(self):
        def state(*_):
            self.start()
            return torch.zeros(16, dtype=torch.uint8)

        def nothing(*_, **__):
            return nullcontext()

        cuda = {
            "is_available": lambda: self.count() > 0,
            "device_count": self.count,
            "init": self.start,
            "is_initialized": lambda: self.started,
            "current_device": lambda: self.current,
            "set_device": self._set_device,
            "device": self._on,
            "get_device_properties": self._properties,
            "get_device_name": lambda *device: self._properties(*device).name,
            "get_device_capability": lambda *_: (9, 0),
            "mem_get_info": lambda *_: (MEMORY, MEMORY),
            "memory_reserved": lambda *_: 0,
            "memory_allocated": lambda *_: 0,
            "get_rng_state": state,
            "get_rng_state_all": lambda: [state() for _ in range(self.count())],
            "get_sync_debug_mode": lambda: self.sync_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_mode", mode),
            "is_current_stream_capturing": lambda: self.capturing,
            "CUDAGraph": Graph,
            "graph": self._capture,
        }
        idle = """manual_seed manual_seed_all set_rng_state set_rng_state_all synchronize
            empty_cache Stream stream graph_pool_handle"""
        cuda |= dict.fromkeys(idle.split(), nothing)
        mps = {"manual_seed": nothing, "set_rng_state": nothing, "get_rng_state": state}
        stream = SimpleNamespace(is_capturing=lambda: self.capturing)
        wrapper, group = Tensor._make_wrapper_subclass, Optimizer._group_tensors_by_device_and_dtype

        def by_device(*args, **kwargs):  # torch groups them in C++, where all is on the CPU
            groups = group(*args, **kwargs).items()
            return {(each[0][0][0].device, dtype): each for (_, dtype), each in groups}

        return [
            *((torch.cuda, *each) for each in cuda.items()),
            *((torch.mps, *each) for each in mps.items()),
            (torch.accelerator, "current_stream", lambda *_: stream),
            (Optimizer, "_group_tensors_by_device_and_dtype", staticmethod(by_device)),
            (torch.backends.cudnn, "is_acceptable", lambda _: False),  # so RNNs are not flattened
            (gc, "collect", nothing),  # which is slow, and frees no real graph here
            # torch's own code calls this before it makes a tensor on a GPU.
            (torch.cuda, "_lazy_init", self.start),
            (
                Tensor,
                "_make_wrapper_subclass",
                lambda *a, **k: wrapper(*a, **k | {"device": "cpu"}),
            ),
        ]


def _caller():
    """The innermost line that is neither torch's nor the stand-in's."""
    for frame, line in traceback.walk_stack(None):
        file = Path(frame.f_code.co_filename)
        if not {"torch", "stand_in", "lightning"} & set(file.parts):
            return f"{file}:{line}"
    return ""


class Graph(TorchDispatchMode):
    """Its numbers, shapes and tensors are those of the capture, as in a real one."""

    def __init__(self):
        super().__init__()
        self.operations, self.replays = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.namespace == "aten":
            self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        fresh, self.replays = {}, self.replays + 1

        def latest(value):
            return list(map(latest, value)) if type(value) is list else fresh.get(id(value), value)

        with torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, result in self.operations:
                new = func(*map(latest, args), **{k: latest(v) for k, v in kwargs.items()})
                old, new = map(tensors_in, (result, new))
                fresh.update(zip(map(id, old), new, strict=True))
