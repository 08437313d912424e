"""Let held-out rows set the size of the `refit` estimator, and the noise.

The weights' spread is what makes errors larger on new rows than on the training rows. So the gap
between the two mean squared errors measures the epistemic variance, without any model of training.
"""

import math

from torch import Tensor

# Chosen on the design half of benchmarks/sizes.
VARIANCE_PER_GAP = 0.4
TRUST = 0.3
"""The weight of a precisely measured gap, for as long as it roughly agrees with the estimate."""
AGREEMENT = 3.0
"""The factor in variance, beyond the gap's own uncertainty, past which the gap alone decides."""


def gain_for(variances: Tensor, held_out: Tensor, training: Tensor) -> float:
    """What multiplies the covariance. `variances` are the epistemic ones of the held-out rows, and
    the others the squared errors of held-out and of training rows, each summed over outputs."""
    predicted = float(variances.mean()) / VARIANCE_PER_GAP
    if not predicted or min(len(held_out), len(training)) < 2:
        return 1.0
    gap = float(held_out.mean() - training.mean()) / predicted
    error = math.hypot(*(float(e.std()) / len(e) ** 0.5 for e in (held_out, training))) / predicted
    # A few rows may by chance all have small errors, and so seem precise.
    weight = TRUST / (1 + (2 * max(error, 2 / len(held_out) ** 0.5) / max(gap, 1)) ** 2)
    nudged = max(gap, error, 1e-6) ** weight
    least, most = (gap - 2 * error) / AGREEMENT, (max(gap, 0) + 2 * error) * AGREEMENT
    return min(max(nudged, least), most)
