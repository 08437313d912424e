"""How any Lightning `Trainer` is run here: on one device, quietly, with the caller's signals."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch


def on_one(package: ModuleType, device: torch.device) -> dict[str, Any]:
    """One device and a plain environment, or Lightning would start a distributed run."""
    devices = [_number_of(device)] if device.type == "cuda" else 1
    environment = import_module(f"{package.__name__}.plugins.environments").LightningEnvironment()
    return {"accelerator": device.type, "devices": devices, "plugins": [environment]}


def _number_of(gpu: torch.device) -> int:
    return torch.cuda.current_device() if gpu.index is None else gpu.index


@contextmanager
def flags_kept(device: torch.device) -> Iterator[None]:
    """A `Trainer` sets the current GPU, and for some options torch's flags, and leaves them so."""
    cudnn = torch.backends.cudnn
    benchmark, mode = cudnn.benchmark, torch.get_deterministic_debug_mode()
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield
    finally:
        cudnn.benchmark = benchmark
        if torch.get_deterministic_debug_mode() != mode:
            torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def fit_with_callers_signals(
    trainer: Any, module: Any, batches: Any, resume_from: Path | None = None
) -> None:
    """Lightning would turn SIGTERM into a successful exit, and Ctrl-C into `SystemExit`."""
    vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        trainer.fit(module, batches, ckpt_path=resume_from)
    except SystemExit as error:
        if not isinstance(interrupt := error.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, on_interrupt)  # it was set to be ignored
        raise interrupt from None


@contextmanager
def without_banners(package: ModuleType, least: int = logging.WARNING) -> Iterator[None]:
    logger = logging.getLogger(package.__name__)
    level = logger.level
    logger.setLevel(least)
    try:
        yield
    finally:
        logger.setLevel(level)
