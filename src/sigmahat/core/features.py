"""Training data as the features that frozen layers make of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sigmahat.core.examples import Batches, Examples
from sigmahat.core.frozen import Cut, Rest
from sigmahat.core.inputs import Inputs, probe_of
from sigmahat.core.network import EVALUATION_BATCH


@dataclass(frozen=True)
class _Drawn(Examples):
    draws: int = 1


def resumed(
    modules: Sequence[nn.Module], data: Batches, room: int, most_rows: int = EVALUATION_BATCH
) -> tuple[list[nn.Module], Examples] | None:
    """What follows the frozen layers in each module, and its data. None unless the modules have
    the same frozen layers, and the features fit in `room` bytes."""
    first, sample = modules[0], data.sample
    cut = None if data.targets_vary else Cut.find(first, probe_of(sample.inputs))
    if not cut or not cut.is_shared_by(modules):
        return None
    targets: list[Tensor] = []
    weights: list[Tensor | None] = []

    def inputs() -> Iterator[Inputs]:
        for _, batch in data.batches(min(cut.batch_size, most_rows)):
            targets.append(batch.targets)
            weights.append(batch.weights)
            yield batch.inputs

    if not (features := cut.features(first, inputs(), len(data), room)):
        return None
    known = [each for each in weights if each is not None]
    parts = torch.cat(targets), torch.cat(known) if known else None, data.groups, data.counting
    return [Rest(module, cut) for module in modules], _Drawn(features, *parts, draws=data.draws)
