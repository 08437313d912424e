"""How any Lightning `Trainer` is run here: on one device, quietly, with the caller's signals."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch


def on_one(package: ModuleType, device: torch.device) -> dict[str, Any]:
    """One device and a plain environment, or Lightning would start a distributed run."""
    devices = 1 if device.type == "cpu" else [device.index or 0]
    environment = import_module(f"{package.__name__}.plugins.environments").LightningEnvironment()
    return {"accelerator": device.type, "devices": devices, "plugins": [environment]}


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
