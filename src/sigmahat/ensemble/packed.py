"""Training by our recipe, many members at once."""

import gc
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from sigmahat.core.devices import moved
from sigmahat.core.features import resumed
from sigmahat.core.frozen import FEATURE_BYTES
from sigmahat.ensemble.checkpoint import CostListener, History
from sigmahat.ensemble.fitting import Setup
from sigmahat.ensemble.groups import StackError, form_groups
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.recipe import Recipe
from sigmahat.ensemble.steps import Task
from sigmahat.ensemble.training import Training


@dataclass
class PackedTraining(Training):
    setup: Setup
    recipe: Recipe
    variance_scale: float = 1.0
    variance_floor: Sequence[float] = ()

    def train(
        self,
        members: Sequence[Member],
        listener: CostListener | None = None,
        checkpoint: Path | None = None,
    ) -> tuple[list[nn.Module], History]:
        # Imported here because Lightning takes seconds to load and prediction has no use for it.
        from sigmahat.ensemble.trainer import train

        task = Task(self.setup.examples, self.setup.likelihood, self.recipe)
        largest = max(2, len(members))  # one stands for no stacks at all
        while True:
            built = (moved(member.build(self.setup.make_model), task.device) for member in members)
            networks = list(map(_in_training_mode, built))
            try:
                history = train(
                    form_groups(members, *_unfrozen(networks, task), largest), listener, checkpoint
                )
                return [network.eval() for network in networks], history
            except StackError as error:
                largest = max(1, error.smaller)
                warnings.warn(
                    f"Training starts again with {largest} at a time, because a stack of "
                    f"networks failed: {error}.",
                    stacklevel=2,
                )
            task = replace(task)  # with a new recorder
            gc.collect()  # the failed stacks hold the memory


def _unfrozen(networks: list[nn.Module], task: Task) -> tuple[list[nn.Module], Task]:
    """What follows the networks' frozen layers, and its task. The weights stay the networks'."""
    recipe, examples = task.recipe, task.examples
    if examples.augmented or recipe.fgsm or recipe.drop_dead_units:
        return networks, task
    if not (found := resumed(networks, examples, FEATURE_BYTES)):
        return networks, task
    return found[0], replace(task, examples=found[1])


def _in_training_mode(network: nn.Module) -> nn.Module:
    """Parts that come in evaluation mode stay in it. If the whole network does, as one that was
    just loaded may, that shows no intent, and only its frozen parts stay."""
    parts = [network] if network.training else filter(_is_frozen, network.modules())
    resting = [layer for part in parts for layer in part.modules() if not layer.training]
    network.train()  # which the user may have overridden
    for layer in resting:
        layer.training = False
    return network


def _is_frozen(part: nn.Module) -> bool:
    return {weight.requires_grad for weight in part.parameters()} == {False}
