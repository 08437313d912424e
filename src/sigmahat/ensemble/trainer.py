"""One Lightning run that trains a pack of members."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import lightning
import torch
from torch import Tensor

from sigmahat.core.inputs import spans
from sigmahat.core.progress import progress_bar
from sigmahat.core.quick_products import quick_products
from sigmahat.core.torch_internals import load_compiler
from sigmahat.core.turns import own_turn, turn_lent
from sigmahat.ensemble.checkpoint import Checkpoint, CostListener, History
from sigmahat.ensemble.lightning_runs import (
    fit_with_callers_signals,
    flags_kept,
    on_one,
    without_banners,
)
from sigmahat.ensemble.steps import Group

load_compiler()

# Optimiser steps per Lightning step and per point of the cost curve: Lightning's own overhead
# would otherwise exceed the arithmetic of a small network.
STRIDE = 100
_MANY_WEIGHTS = 20_000  # in a group; for fewer, the quick products cost more than they save


class PackModule(lightning.LightningModule):
    def __init__(self, groups: Sequence[Group], listener: CostListener) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.groups, self.listener = groups, listener

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [group.optimizer for group in self.groups]

    def training_step(self, span: slice) -> None:
        steps = range(span.start, span.stop)
        with self._products():
            costs = torch.cat([group.advance(steps) for group in self.groups])
        self._refuse_divergence(costs, steps)
        self.listener(steps.stop, costs.tolist())

    def _products(self) -> AbstractContextManager[None]:
        first = self.groups[0]
        weights = sum(map(torch.numel, first.weights()))
        return quick_products(first.task.device) if weights >= _MANY_WEIGHTS else nullcontext()

    def _refuse_divergence(self, costs: Tensor, steps: range) -> None:
        members = [member for group in self.groups for member in group.members]
        diverged = [str(members[i].index) for i in (~costs.isfinite()).nonzero().flatten()]
        if diverged:
            raise FloatingPointError(
                f"Member {', '.join(diverged)} of {members[0].population!r} diverged by step "
                f"{steps.stop}. Lower the learning rate, or standardise the inputs and targets."
            )


def train(
    groups: Sequence[Group], listener: CostListener | None, checkpoint: Path | None
) -> History:
    """Train the groups' networks in place; return the members' costs by step."""
    task, members = groups[0].task, [member for group in groups for member in group.members]
    label = f"Training {members[0].population} {members[0].index}–{members[-1].index}"
    saved = Checkpoint(checkpoint, groups) if checkpoint else None
    history = saved.resume() if saved else {}
    remaining = [span for span in spans(task.recipe.steps, STRIDE) if span.stop not in history]

    def record(step: int, costs: list[float]) -> None:
        history[step] = costs
        bar.update(step - bar.n)
        if saved and step < task.recipe.steps:
            saved.save_if_due(history)
        with turn_lent():  # other threads may predict, and the listener may wait for them
            if listener:
                listener(step, costs)

    with own_turn(), _quiet_lightning(), progress_bar(label, task.recipe.steps, "steps") as bar:
        place = on_one(lightning.pytorch, task.device)
        trainer = lightning.Trainer(**place, max_epochs=1, barebones=True)
        with flags_kept(task.device):
            fit_with_callers_signals(trainer, PackModule(groups, record), iter(remaining))
    for group in groups:
        group.write_back()
    return history


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Its banners and advice concern a Trainer that the user never sees."""
    with without_banners(lightning.pytorch, logging.ERROR), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        warnings.filterwarnings("ignore", ".*capturable=True")  # not every step is recorded
        yield
