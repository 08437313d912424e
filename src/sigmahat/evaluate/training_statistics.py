"""How well a network was trained: the statistics of the paper's Table 1."""

import numpy as np
from torch import Tensor, nn

from sigmahat.core.batch_sizes import rows_at_once
from sigmahat.core.examples import Examples
from sigmahat.core.likelihoods import Gaussian, Likelihood
from sigmahat.core.network import outputs_for
from sigmahat.core.objective import measure_objective
from sigmahat.core.storage import Array
from sigmahat.core.streamlining import streamlined
from sigmahat.core.targets import prepared


def training_statistics(
    network: nn.Module,
    rows: Tensor,
    sets: tuple[Examples, Examples],
    likelihood: Likelihood,
    l2: float | None,
    units: Array,
) -> dict[str, float]:
    """Accuracy, or RMSE in the targets' `units`, on the training and test `sets`. Given λ, also
    the cost and its gradient on the `rows` that the network was trained on."""
    (train, test), score = sets, "accuracy" if likelihood.classifies else "rmse"
    size, network = rows_at_once(network, train.inputs), streamlined(network, train.inputs)
    fitted, predicted = (outputs_for(network, part.inputs, size) for part in sets)
    if isinstance(likelihood, Gaussian):  # the network's own noise, as in its training
        errors = train.targets[rows].double() - fitted[rows].double()
        likelihood = Gaussian.from_squared_errors(errors.square().nanmean(0))
    scores = {
        f"train_{score}": _score(likelihood, fitted, train.targets, units),
        f"test_{score}": _score(likelihood, predicted, test.targets, units),
    }
    if l2 is None:
        return scores
    objective = measure_objective(network, *prepared(network, train, likelihood), l2, rows, size)
    return scores | objective._asdict()


def _score(likelihood: Likelihood, outputs: Tensor, targets: Tensor, units: Array) -> float:
    if not likelihood.classifies:
        errors = (likelihood.mean(outputs) - targets).numpy() * units
        return float(np.sqrt(np.nanmean(np.square(errors))))
    right = outputs.argmax(1) == targets if targets.ndim == 1 else (outputs > 0) == (targets > 0.5)
    return float(right[targets.isfinite()].double().mean())
