"""A predictor's answers beside the right ones, read a batch at a time."""

import torch
from torch import Tensor

from sigmahat.core.examples import Batches
from sigmahat.core.likelihoods import Likelihood, PerPosition
from sigmahat.core.prediction import Prediction, Predictor, by_position
from sigmahat.core.progress import progress_bar

_MOST_VALUES = 2**22  # of pixels or tokens, times their classes


def answers(predictor: Predictor, data: Batches) -> tuple[Prediction, Tensor, Likelihood]:
    """Each pixel or token that has a label is a row. Of too many, a random share is kept."""
    parts, generator = [], torch.Generator().manual_seed(0)
    with progress_bar("Predicting", len(data), "examples") as bar:
        for batch in data.each():
            whole = predictor.predict(batch.inputs)
            p, targets, likelihood = by_position(whole, batch.targets.cpu(), predictor.likelihood)
            if isinstance(predictor.likelihood, PerPosition):
                share = _MOST_VALUES / (whole.mean[0].numel() * len(data))
                known = likelihood.known(targets)[:, 0]
                kept = known & (torch.rand(len(targets), generator=generator) < share)
                p, targets = p.mapped(lambda values, kept=kept: values[kept]), targets[kept]  # type: ignore[misc]
            parts.append((p, targets))
            bar.update(len(batch))
    predictions, labels = zip(*parts, strict=True)
    return Prediction.joined(predictions), torch.cat(labels), likelihood


def label_shares(targets: Tensor, likelihood: Likelihood, classes: int) -> Tensor:
    """[n, labels, classes]: one-hot or soft, and all zero for a label that is missing."""
    shares = likelihood.looked_up(likelihood.filled(targets), torch.eye(classes).double())
    return shares * likelihood.known(targets)[..., None]
