"""What is added to a user's `Trainer`: a loss curve, and checkpoints between epochs."""

import io
import math
import pickle
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sigmahat.core.random_state import generator_states, restore_generators
from sigmahat.core.states import as_array, from_array
from sigmahat.core.storage import Array
from sigmahat.ensemble.own_progress import Progress


def our_callback(base: type, progress: Progress) -> Any:
    """`base` is the `Callback` of whichever of Lightning's two packages the module is from."""
    return type("Sigmahat", (_Hooks, base), {})(progress)


class _Hooks:
    # Lightning skips a hook that can't be called. Empty ones slow a small network by percents.
    on_train_batch_start = on_before_zero_grad = on_before_optimizer_step = None
    on_before_backward = on_after_backward = None

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._losses: list[Tensor] = []  # left on the device, so that no step waits for it
        self._besides: Any = None  # what Lightning's own checkpoint lacks

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.numel() == 1:
            self._losses.append(loss.detach())

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """Report the mean of the losses that `training_step` returned."""
        losses, self._losses = self._losses, []
        mean = float(torch.hstack(losses).float().mean()) if losses else math.nan
        # Lightning has divided each loss by the number of batches to a step.
        self._progress.report(trainer.global_step, mean * trainer.accumulate_grad_batches)

    @contextmanager
    def saved_file(self) -> Iterator[Path | None]:
        """For `Trainer.fit` to go on from, if this member was begun."""
        if not (saved := self._progress.unfinished):
            yield None
            return
        with tempfile.TemporaryDirectory() as scratch:
            saved["trainer"].tofile(file := Path(scratch, "trainer.ckpt"))
            try:
                torch.load(file, "cpu", weights_only=True)
                self._besides = from_array(saved["besides"])
            except pickle.UnpicklingError:
                warnings.warn(
                    "The Trainer's state holds objects that only pickle could load, so the "
                    "unfinished member starts again. Keep tensors and plain values in state_dict.",
                    stacklevel=2,
                )
            yield file if self._besides else None

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        """Schedulers and callbacks are done with the last epoch, and nothing has been drawn for
        this one, provided that this is the first callback."""
        if self._besides:
            self._restore(trainer, module)
        elif trainer.current_epoch:
            self._progress.save_if_due(lambda: _snapshot(trainer, module))

    def _restore(self, trainer: Any, module: Any) -> None:
        (generators, modes, trainable), self._besides = self._besides, None
        restore_generators(generators, module.device)
        for layer, mode in zip(module.modules(), modes, strict=True):
            layer.training = mode
        for weight, is_trained in zip(module.parameters(), trainable, strict=True):
            weight.requires_grad_(is_trained)
        # From here it is an epoch like any other, and shuffles from the restored generator.
        epochs = trainer.fit_loop
        for loop in (epochs, epochs.epoch_loop, epochs.epoch_loop.val_loop):
            loop.on_iteration_done()


def _snapshot(trainer: Any, module: Any) -> dict[str, Array]:
    besides = (
        generator_states(module.device),
        [layer.training for layer in module.modules()],  # hooks freeze and thaw layers on the way
        [weight.requires_grad for weight in module.parameters()],
    )
    state = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    for name in [name for name in state if name.endswith("hyper_parameters")]:
        del state[name]  # which may be any objects, and are made again with the module
    torch.save(state, file := io.BytesIO())
    return {"trainer": np.frombuffer(file.getbuffer(), np.uint8), "besides": as_array(besides)}
