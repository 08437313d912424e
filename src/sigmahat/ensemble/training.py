"""The one thing that an ensemble asks of any way of training: train these members on their rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from sigmahat.ensemble.checkpoint import CostListener, History
from sigmahat.ensemble.fitting import Setup
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.recipe import OwnRecipe, Recipe


class Training(ABC):
    """Whatever can be refused has been by the time that one is made."""

    setup: Setup
    recipe: Recipe | OwnRecipe
    variance_scale: float = 1.0
    variance_floor: Sequence[float] = ()
    """With the scale, the correction that was chosen along with the recipe."""

    def require_heard(self, listener: CostListener | None) -> None:
        """Refuse a listener that would never be called."""
        return

    @abstractmethod
    def train(
        self,
        members: Sequence[Member],
        listener: CostListener | None = None,
        checkpoint: Path | None = None,
    ) -> tuple[list[nn.Module], History]:
        """Their networks in evaluation mode, each trained on `member.rows` from its own seeds."""
