"""How a network is trained. Bootstrap replicates and deep ensembles share every setting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

from sigmahat.core.choices import require_choice

Schedule = str | Sequence[tuple[int, float]]
TRAINER_LIMITS = {"max_epochs", "max_steps", "max_time"}  # given none, Lightning runs 1,000 epochs
MEMBER = "sigmahat_member"  # the hyperparameter that tells a Trainer's logger whose run it is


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


@dataclass(frozen=True)
class OwnRecipe:
    """The user's own training, of which only the keywords of `Ensemble.fit` are known."""

    description: dict[str, Any]
    """The keywords as they are saved, with functions and objects by name."""
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The keywords themselves. Code is never saved, so after loading there are none."""
    l2 = None  # whatever penalty it has is unknown


def described(value: Any, in_full: bool = False) -> Any:
    """As JSON that is the same in every process. `in_full` adds objects' plain attributes."""
    if isinstance(value, Mapping):
        return {str(key): described(part, in_full) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [described(part, in_full) for part in value]
    if isinstance(value, partial):
        return described([value.func, *([value.args, value.keywords] if in_full else [])], in_full)
    if isinstance(value, bool | str | None):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    name = getattr(value, "__name__", type(value).__name__)
    held = getattr(value, "__dict__", {}).items()
    return [name, {k: v for k, v in held if isinstance(v, Real | str)}] if in_full else name
