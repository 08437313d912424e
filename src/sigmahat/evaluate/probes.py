"""What a predictor says of disturbed inputs, and which inputs it is most and least sure of."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sigmahat.core.examples import Examples, spread_rows, tensors_in
from sigmahat.core.prediction import Prediction
from sigmahat.evaluate.shifts import shifted

SHIFTED_ROWS, EXTREMES = 300, 12


def scores_under_shifts(
    predict: Callable[[Tensor], Prediction], examples: Examples
) -> Iterator[tuple[str, float, float]]:
    """The kind of shift, its size, and the mean uncertainty score."""
    if cases := list(shifted(*tensors_in(spread_rows(examples.inputs, SHIFTED_ROWS)))):
        scores = predict(torch.cat([case[2] for case in cases])).score.chunk(len(cases))
        for (kind, size, _), score in zip(cases, scores, strict=True):
            yield kind, size, float(score.mean())


def extremes(p: Prediction, examples: Examples) -> dict[str, Tensor]:
    """A classifier's most certain inputs, then its least."""
    (inputs,), targets = tensors_in(examples.inputs), examples.targets
    order, count = p.score.argsort(stable=True), min(EXTREMES, (len(inputs) + 1) // 2)
    rows = torch.cat([order[:count], order[-count:].flip(0)])
    guesses = p.mean.argmax(1) if targets.ndim == 1 else p.mean[:, 0].round()
    classes = {"labels": targets.view(len(targets), -1)[:, 0].long(), "guesses": guesses.long()}
    return {k: v[rows] for k, v in {"inputs": inputs, **classes, "scores": p.score}.items()}
