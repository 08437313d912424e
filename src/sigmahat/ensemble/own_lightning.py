"""A LightningModule trained by its own `training_step`, with a new `Trainer` for each member."""

import copy
import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from sigmahat.core.choices import require_choice
from sigmahat.ensemble.fitting import lightning_package
from sigmahat.ensemble.lightning_runs import (
    fit_with_callers_signals,
    flags_kept,
    on_one,
    without_banners,
)
from sigmahat.ensemble.own_callback import our_callback
from sigmahat.ensemble.own_data import with_loader
from sigmahat.ensemble.own_progress import Progress
from sigmahat.ensemble.own_training import OwnTraining
from sigmahat.ensemble.recipe import MEMBER, TRAINER_LIMITS, Recipe, require_count

_LENGTHS = {"epochs": "max_epochs", "steps": "max_steps"}
_PLACING = {"devices", "num_nodes", "strategy", "plugins"}


class LightningTraining(OwnTraining):
    keywords = ("epochs", "steps", "batch_size", "shuffle", "trainer")
    remedy = (
        "a LightningModule trains by its own training_step. Set such things there, in "
        "configure_optimizers or in trainer={...}. To have sigmahat's recipe instead, pass the "
        "plain network that the module holds."
    )

    uses_loader = True

    def _check(self) -> None:
        settings = self.settings
        self._lightning = import_module(lightning_package(self.setup.make_model) or "")
        self._options = _trainer_options(settings, self._lightning.Trainer)
        if self.data.loader is not None and settings.keys() & {"batch_size", "shuffle"}:
            raise ValueError("Your DataLoader decides batch_size and shuffle. Set them there.")
        require_count("batch_size", settings.get("batch_size", 1), 1)
        with without_banners(self._lightning), flags_kept(self.device):
            # Making a Trainer costs as much as several steps of a small network.
            if self._options.keys() & _PLACING and self._trainer().world_size > 1:
                raise ValueError(
                    "A member trains in one process. Leave out devices, num_nodes and strategy, "
                    "and share out the members with members=range(...) and device=."
                )

    def _fit(self, network: Any, rows: Tensor, progress: Progress) -> nn.Module:
        batches = self._loader(rows)
        if self.data.datamodule is not None:
            batches = with_loader(self.data.datamodule, batches)
        ours = our_callback(self._lightning.Callback, progress)
        with without_banners(self._lightning), flags_kept(self.device), ours.saved_file() as file:
            trainer, member = self._trainer(ours), progress.member
            for logger in trainer.loggers:
                logger.log_hyperparams({MEMBER: f"{member.population}/{member.index}"})
            fit_with_callers_signals(trainer, network, batches, file)
        network.trainer = None  # which holds the optimiser's state and the data
        return network

    def _loader(self, rows: Tensor) -> DataLoader[Any]:
        weights = None if self.row_weights is None else self.row_weights[rows]
        if self.data.loader is not None:
            return self.data.resampled_loader(rows, self.setup.sample, weights)
        chances = None if weights is None else WeightedRandomSampler(weights.tolist(), len(rows))
        size = int(self.settings.get("batch_size", Recipe.batch_size))
        shuffle = self.settings.get("shuffle", Recipe.shuffle)
        return DataLoader(
            self.data.dataset(rows, self.setup.sample), size, shuffle and not chances, chances
        )

    def _trainer(self, *ours: Any) -> Any:
        options = copy.deepcopy(self._options)  # callbacks such as EarlyStopping have a memory
        given, kinds = options.pop("callbacks", None) or [], self._lightning.callbacks
        callbacks = list(given) if isinstance(given, list | tuple) else [given]
        # Hundreds of members should leave no files and draw no bars that nobody asked for.
        asked = {
            "enable_checkpointing": any(isinstance(c, kinds.Checkpoint) for c in callbacks),
            "enable_progress_bar": any(isinstance(c, kinds.ProgressBar) for c in callbacks),
        }
        defaults = on_one(self._lightning, self.device)
        defaults |= {"logger": False, "enable_model_summary": False}
        if "accelerator" in options:
            defaults["devices"] = 1
        return self._lightning.Trainer(**defaults | asked | options, callbacks=[*ours, *callbacks])


def _trainer_options(settings: Mapping[str, Any], trainer_class: type) -> dict[str, Any]:
    if not isinstance(given := settings.get("trainer", {}), Mapping):
        raise TypeError(
            "Each member needs a new Trainer, so pass its options, as in "
            "trainer={'max_epochs': 30}, and not a Trainer."
        )
    options = dict(given)
    for name in options:
        require_choice("Trainer option", name, list(inspect.signature(trainer_class).parameters))
    for ours, theirs in _LENGTHS.items():
        if ours in settings:
            if theirs in options:
                raise ValueError(f"Give {ours} or the Trainer's {theirs}, not both.")
            require_count(ours, settings[ours], 1)
            options[theirs] = int(settings[ours])
    if not options.keys() & TRAINER_LIMITS:
        raise ValueError(
            "The LightningModule trains by its own training_step, so say for how long: pass "
            "epochs=, or give the Trainer max_epochs, max_steps or max_time."
        )
    if options.get("reload_dataloaders_every_n_epochs"):
        raise ValueError(
            "A member keeps one resample, so its loader can't be reloaded. Leave out "
            "reload_dataloaders_every_n_epochs, or run the Trainer yourself in train=my_loop."
        )
    return options
