"""The noise of networks that were trained elsewhere, from their training rows alone."""

from dataclasses import replace

from torch import nn

from sigmahat.core.examples import Batches
from sigmahat.core.inputs import Inputs
from sigmahat.core.likelihoods import Heteroscedastic, Normal
from sigmahat.core.noise import noise_factors
from sigmahat.core.prediction import Prediction
from sigmahat.delta.delta import Delta


def left_one_out(
    likelihood: Normal,
    p: Prediction,
    sample: Inputs,
    network: nn.Module,
    examples: Batches,
    memory_gb: float | None,
) -> Normal:
    """The Delta method says what errors the `network` would make on new rows. `p` is the ensemble's
    prediction, under this `likelihood`, for a `sample` of the training inputs."""
    variance = likelihood.settings().get("variance")
    try:
        delta = Delta.fit(
            network, examples, likelihood=likelihood.name, variance=variance, memory_gb=memory_gb
        )
    except MemoryError as error:
        raise MemoryError(
            "The networks are too large for their noise to be found from the training rows. Raise "
            "memory_gb, or pass held-out rows as validation=."
        ) from error
    except ValueError as error:
        raise ValueError(
            f"The noise could not be found from the training rows. {error} Held-out rows, as "
            "validation=, need no derivatives."
        ) from error
    expected, noise = delta.predict(sample).total_std.square(), p.aleatoric_std.square()
    if isinstance(corrected := delta.noise_model, Heteroscedastic):
        likelihood = replace(corrected, factors=())
        noise = noise + noise.new_tensor(corrected.floors)
    return likelihood.widened(noise_factors(expected, noise, p.epistemic_std.square()))
