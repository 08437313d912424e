"""How a network is trained. Bootstrap replicates and deep ensembles share every setting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real

from sigmahat.core.choices import require_choice

Schedule = str | Sequence[tuple[int, float]]


def require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


@dataclass(frozen=True)
class Recipe:
    """Adam on the mean negative log-likelihood plus (l2 / 2)‖ω‖²."""

    l2: float = 1e-4
    steps: int = 2000
    batch_size: int = 100
    learning_rate: float | None = None
    """The peak rate of a named schedule; 0.005 unless given."""
    schedule: Schedule = "cosine"
    """`cosine`, `constant`, or pairs of (first step, learning rate)."""
    warmup: int = 0
    """Steps over which the rate rises linearly from zero."""
    shuffle: bool = True
    drop_dead_units: bool = False
    """Remove units as they die. Much faster under a strong L2, but they can never come back."""
    fgsm: bool | float | Sequence[float] = False
    """Add the loss at x + ε·sign(∇ₓℓ). ε for all features or for each; True is 1% of each range."""
    beta: float = 0.0
    """β-NLL: weight each example's loss by its predicted variance to this power."""
    clip: float | None = None
    """The largest norm of a member's gradient."""

    def __post_init__(self) -> None:
        require_count("steps", self.steps, 1)
        require_count("batch_size", self.batch_size, 1)
        require_count("warmup", self.warmup, 0)
        if not 0 <= self.l2 < math.inf:
            raise ValueError(f"l2 must be zero or positive, not {self.l2}.")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be positive, not {self.learning_rate}.")
        if not 0 <= self.beta <= 1:
            raise ValueError(f"beta must lie between 0 and 1, not {self.beta}.")
        if self.clip is not None and not 0 < self.clip < math.inf:
            raise ValueError(f"clip must be positive, not {self.clip}.")
        epsilons = self.fgsm if isinstance(self.fgsm, Sequence) else [self.fgsm]
        if not all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in epsilons):
            raise ValueError(f"fgsm must be True, or steps ε of zero or more, not {self.fgsm!r}.")
        if self.warmup >= self.steps:
            raise ValueError(f"warmup is {self.warmup}, but must be at most {self.steps - 1}.")
        if isinstance(self.schedule, str):
            require_choice("schedule", self.schedule, ("cosine", "constant"))
        else:
            self._check_pairs(self.schedule)

    def _check_pairs(self, pairs: Sequence[tuple[int, float]]) -> None:
        if self.learning_rate is not None:
            raise ValueError("The schedule lists its own rates, so leave out learning_rate.")
        starts = [start for start, _ in pairs]
        if starts[:1] != [0]:
            raise ValueError("The schedule's first pair must start at step 0, as in [0, 0.001].")
        if any(later <= earlier for earlier, later in pairwise(starts)):
            raise ValueError(
                f"The schedule's steps {starts} must increase, as in {sorted(set(starts))}."
            )
        if starts[-1] >= self.steps:
            raise ValueError(
                f"The schedule changes at step {starts[-1]}, but the last step is "
                f"{self.steps - 1}. Drop that pair or raise steps."
            )
        for start, rate in pairs:
            if not 0 < rate < math.inf:
                raise ValueError(f"The schedule's rate at step {start} must be positive: {rate}.")

    def rate(self, step: int) -> float:
        ramp = min(1.0, (step + 1) / self.warmup) if self.warmup else 1.0
        if not isinstance(self.schedule, str):
            return ramp * [rate for start, rate in self.schedule if start <= step][-1]
        decay = (1 + math.cos(math.pi * step / self.steps)) / 2 if self.schedule == "cosine" else 1
        return ramp * decay * (self.learning_rate or 0.005)
