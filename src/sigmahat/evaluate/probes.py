"""What a predictor says of disturbed inputs, and which inputs it is most and least sure of."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from sigmahat.core.examples import Examples
from sigmahat.core.inputs import spread_rows, tensors_in
from sigmahat.core.prediction import Prediction
from sigmahat.evaluate.shifts import shifted

SHIFTED_ROWS, EXTREMES = 300, 12


def scores_under_shifts(
    predict: Callable[[Tensor], Iterable[Prediction]], examples: Examples
) -> list[list[tuple[str, float, float]]]:
    """For each prediction: the kind of shift, its size, and the mean uncertainty score."""
    if not (cases := list(shifted(*tensors_in(spread_rows(examples.inputs, SHIFTED_ROWS))))):
        return []
    kinds, sizes, inputs = zip(*cases, strict=True)
    means = (p.score.view(len(cases), -1).mean(1).tolist() for p in predict(torch.cat(inputs)))
    return [list(zip(kinds, sizes, each, strict=True)) for each in means]


def extremes(p: Prediction, examples: Examples) -> dict[str, Tensor]:
    """A classifier's most certain inputs, then its least."""
    (inputs,), targets = tensors_in(examples.inputs), examples.targets
    order, count = p.score.argsort(stable=True), min(EXTREMES, (len(inputs) + 1) // 2)
    rows = torch.cat([order[:count], order[-count:].flip(0)])
    guesses = p.mean.argmax(1) if targets.ndim == 1 else p.mean[:, 0].round()
    labels = targets.view(len(targets), -1)[:, 0]
    labels = labels.where(labels.isfinite(), guesses)  # a missing one contradicts no guess
    classes = {"labels": labels.long(), "guesses": guesses.long()}
    return {k: v[rows] for k, v in {"inputs": inputs, **classes, "scores": p.score}.items()}
