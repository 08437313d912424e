"""A population: networks that are trained alike, and differ by their seeds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

STATISTICS = "statistics.npz"
# In a pack's folder while it trains. The curves are a line of JSON, [step, costs], at a time.
CHECKPOINT, CURVES = "unfinished.npz", "unfinished-curves.jsonl"
LOGGED = "logged.jsonl"  # what its LightningModules log, which stays


@dataclass(frozen=True)
class Population:
    name: str
    """Its folder, and the source of its seeds. Methods that name the same population share it."""
    size: int
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `Ensemble.fit`, which take the place of the study's."""
    own_recipe: bool = False
    """Whether it ignores the study's `training`, λ included."""
    pack_size: int | None = None
    """Networks per job, if that is not for the hardware to decide."""
    train: Callable[..., Any] | None = None
    """Takes the place of `Ensemble.fit`, and is given the `LearningProblem` first."""
    label: str = ""
    """Its name in the training table, where it has a place."""

    @property
    def is_reference(self) -> bool:
        """Whether its spread is what the methods are compared with."""
        return bool(self.options.get("resample"))


def members(pack: str) -> range:
    """A pack is named FIRST-LAST."""
    first, last = map(int, pack.split("-"))
    return range(first, last + 1)
