"""Choose a built-in network, and its size, for a data set."""

from collections.abc import Sequence
from typing import Any

from sigmahat.models.sources import LENET_SIDE


def sized_model(input_shape: Sequence[int], rows: int) -> dict[str, Any]:
    """A config's `model` section."""
    if len(input_shape) == 3 and input_shape[0] <= 4 and min(input_shape[1:]) >= LENET_SIDE:
        return {"source": "lenet"}
    # Narrower again for very many rows: a Delta fit costs rows × weights².
    hidden = [50] if rows < 2000 else [64, 64] if rows < 50_000 else [32, 32]
    return {"source": "mlp", "options": {"hidden": hidden}}
