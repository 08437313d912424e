"""Messages for a name that is not among the valid ones."""

from collections.abc import Iterable
from difflib import get_close_matches

LIKELIHOODS = ("categorical", "bernoulli", "gaussian", "heteroscedastic", "poisson")
"""Here, so that a config can be checked without torch."""
FOR_CLASSES = LIKELIHOODS[:2]
VARIANCE_HEADS = ("softplus", "variance", "log_variance", "std", "log_std")
"""What the second half of a heteroscedastic model's outputs may be. The first is the default."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> str:
    """Name the mistake, the nearest valid choice, and all the others."""
    valid, typed = list(choices), str(name).lower()
    spelled_out = [each for each in valid if "".join(w[:1] for w in each.split("_")) == typed]
    nearest = spelled_out or get_close_matches(typed, valid, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"Unknown {kind} {name!r}.{hint} Valid choices: {', '.join(valid)}."


def require_choice(kind: str, name: object, choices: Iterable[str]) -> None:
    valid = list(choices)
    if name not in valid:
        raise ValueError(unknown(kind, name, valid))
