"""The device that a job runs on, and the clock that times it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path
from typing import TypeVar

import torch
from filelock import FileLock, Timeout

from sigmahat.core.modes import exact_arithmetic
from sigmahat.study.config.sections import Compute

_LOCKS = Path("results", ".locks")
Result = TypeVar("Result")


@contextmanager
def claimed_device(compute: Compute) -> Iterator[torch.device]:
    """The CPU, or a GPU of this job's own: Snakemake does not share GPUs out."""
    torch.set_flush_denormal(True)  # dead weights sink to 1e-40, where arithmetic crawls
    gpus = 0 if compute.device == "cpu" else torch.cuda.device_count()
    if not gpus:
        if compute.device == "cuda":
            raise ValueError("compute.device is cuda, but torch sees no GPU. Use auto or cpu.")
        yield torch.device("cpu")
        return
    # By identity: each job that Slurm gives a GPU calls its own number 0.
    names = [str(torch.cuda.get_device_properties(index).uuid) for index in range(gpus)]
    with first_free(names) as index, torch.cuda.device(index), exact_arithmetic():
        yield torch.device("cuda", index)


@contextmanager
def first_free(names: Sequence[str]) -> Iterator[int]:
    """Wait for one of these GPUs, and hold it."""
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


def timed(device: torch.device, work: Callable[[], Result]) -> tuple[Result, float]:
    """What `work` returns, and its seconds. Every time in a study's tables is taken here."""
    start, result = time.perf_counter(), work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return result, time.perf_counter() - start
