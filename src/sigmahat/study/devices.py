"""The device that a job runs on, and the clock that times it."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from sigmahat.core.devices import CPU, fault_of, gist, has_gpu
from sigmahat.core.modes import exact_arithmetic
from sigmahat.study.config.sections import Compute

_LOCKS = Path("results", ".locks")
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SHARERS = 4  # of one GPU, on which each takes memory for CUDA itself


@contextmanager
def claimed_device(
    compute: Compute, is_small: Callable[[], bool] = lambda: False
) -> Iterator[torch.device]:
    """A large job waits for a GPU of its own, since Snakemake does not share GPUs out. A small one
    stays on the CPU, or shares a GPU if the config insists on one."""
    torch.set_flush_denormal(True)  # dead weights sink to 1e-40, where arithmetic crawls
    insists = compute.device == "cuda"
    if compute.device == "cpu" or not has_gpu():
        fault = "torch sees none" if insists else None
    elif (small := is_small()) and not insists:
        fault = None
    elif not (fault := _fault_of_driver()):
        with _a_gpu(_SHARERS if small else 1) as gpu:
            if not (fault := fault_of(gpu)):
                with torch.cuda.device(gpu), exact_arithmetic():
                    yield gpu
                return
    if insists:
        raise ValueError(f"compute.device is cuda, but no GPU works: {fault}. Use auto or cpu.")
    if fault:
        print(f"Note: Using the CPU, because the GPU does not work: {fault}.")
    with _gpus_hidden():
        yield CPU


def _fault_of_driver() -> str | None:
    """This takes no memory on any GPU, where another job may need it all."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return gist(error)
    return None


@contextmanager
def _a_gpu(sharers: int) -> Iterator[torch.device]:
    # By identity: each job that Slurm gives a GPU calls its own number 0.
    gpus = [torch.cuda.get_device_properties(n).uuid for n in range(torch.cuda.device_count())]
    with first_free([f"{gpu}-{seat}" for seat in range(sharers) for gpu in gpus]) as index:
        yield torch.device("cuda", index % len(gpus))


@contextmanager
def _gpus_hidden() -> Iterator[None]:
    """Lightning and Adam would start CUDA even for work on the CPU."""
    before, os.environ[_VISIBLE] = os.environ.get(_VISIBLE), ""
    try:
        yield
    finally:
        if before is None:
            del os.environ[_VISIBLE]
        else:
            os.environ[_VISIBLE] = before


@contextmanager
def first_free(names: Sequence[str]) -> Iterator[int]:
    """Wait for one of these places, and hold it."""
    _LOCKS.mkdir(parents=True, exist_ok=True)
    for index in cycle(range(len(names))):
        lock = FileLock(_LOCKS / names[index])
        with suppress(Timeout):
            lock.acquire(timeout=0.1)
            break
    try:
        yield index
    finally:
        lock.release()


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU, {threads} thread{'s' * (threads > 1)}"


def timed[Result](device: torch.device, work: Callable[[], Result]) -> tuple[Result, float]:
    """What `work` returns, and its seconds. Every time in a study's tables is taken here."""
    start, result = time.perf_counter(), work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return result, time.perf_counter() - start
