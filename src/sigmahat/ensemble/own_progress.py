"""How far members that train one after another have got, for a listener and for a checkpoint."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from torch import nn

from sigmahat.core.devices import moved
from sigmahat.core.storage import Array
from sigmahat.core.turns import turn_lent
from sigmahat.ensemble import saving
from sigmahat.ensemble.checkpoint import (
    CheckpointFile,
    CostListener,
    History,
    history_arrays,
    history_from,
)
from sigmahat.ensemble.fitting import Setup
from sigmahat.ensemble.members import Member


class Progress:
    def __init__(
        self,
        members: Sequence[Member],
        setup: Setup,
        listener: CostListener | None,
        file: CheckpointFile | None,
    ) -> None:
        self._members, self._listener, self._file = members, listener, file
        self.networks: list[nn.Module] = []
        """Of the members that are finished."""
        self.history: History = {}
        self.unfinished: dict[str, Array] = {}
        """What the next member had saved when it was killed."""
        if file and (stored := file.latest()):
            finished = members[: int(stored.arrays["finished"])]
            networks = saving.unpack_networks(stored, finished, setup.make_model)
            self.networks = [moved(network, setup.device) for network in networks]
            self.history, self.unfinished = history_from(stored), stored.group("unfinished")

    @property
    def member(self) -> Member:
        """The one that is training."""
        return self._members[len(self.networks)]

    def report(self, step: int, loss: float) -> None:
        """Of the member that is training."""
        costs = self.history.setdefault(step, [math.nan] * len(self._members))
        costs[len(self.networks)] = loss
        with turn_lent():  # other threads may predict, and the listener may wait for them
            if self._listener:
                self._listener(step, list(costs))

    def finish(self, network: nn.Module) -> None:
        self.networks.append(network)
        self.unfinished = {}
        self.save_if_due(dict)

    def save_if_due(self, unfinished: Callable[[], dict[str, Array]]) -> None:
        def state() -> dict[str, Array]:
            arrays = {f"unfinished/{name}": array for name, array in unfinished().items()}
            arrays["finished"] = np.array(len(self.networks))
            return arrays | saving.pack_networks(self.networks) | history_arrays(self.history)

        if self._file:
            self._file.save_if_due(state)
