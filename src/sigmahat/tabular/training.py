"""Train a network for each fold, until the rows that they leave out stop gaining.

This is not the packed trainer's recipe, which must end at a minimum for the Delta method and never
lets one member affect another. Here AdamW runs at a steady rate, a running average of the weights
stands in for a schedule, and all the folds stop at the same step.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.examples import Examples
from sigmahat.core.progress import progress_bar
from sigmahat.core.torch_internals import fused_adamw, lerp_each
from sigmahat.tabular.embedding import Embedding
from sigmahat.tabular.heads import Head
from sigmahat.tabular.networks import WIDTH, Networks

_RATE, _DECAY, _WARMUP = 0.004, 0.5, 20
_GATE_RATE = 10 * _RATE  # a gate must find the columns that matter before the weights fit noise
_AVERAGED_STEPS, _CHECK_EVERY, _PATIENCE = 50, 20, 200
_USUAL_ROWS, _BATCH, _STEPS = 3000, 128, 1200
_CHECKED_ROWS = 2000  # of each fold


def most_steps(rows: int) -> int:
    return round(_STEPS * _growth(rows))


def _growth(rows: int) -> float:
    """Larger tables take larger batches and more of them, up to about 200,000 rows."""
    return min(max(1, math.sqrt(rows / _USUAL_ROWS)), 8)


def train_folds(
    examples: Examples,
    folds: Tensor,
    embedding: Embedding,
    head: Head,
    dropout: float,
    steps: int,
    source: torch.Generator,
) -> Networks:
    """Network k learns from the rows whose entry in `folds` is not k. Each target has a weight."""
    count, start, embed = int(folds.max()) + 1, head.start(examples.targets), embedding.single()
    batch = min(round(_BATCH * _growth(len(folds))), len(folds))
    own = [_Rows(folds != fold, source) for fold in range(count)]
    checked = min(_CHECKED_ROWS, int(folds.bincount().max()))
    left_out = torch.stack([_Rows(folds == fold, source).take(checked) for fold in range(count)])

    def read(rows: Tensor) -> list[Tensor]:
        some: Any = examples[rows.flatten()]
        parts = embed(some.inputs), some.targets, some.weights
        return [part.unflatten(0, rows.shape) for part in parts]

    networks, families = Networks.draw(count, len(embed.source), len(start), source), embed.families
    networks.last_bias.add_(start)
    gates = networks.first.new_ones(count, int(families.max()) + 1, 1)
    optimisers = [
        _AdamW(networks[:3], _RATE, _DECAY),
        _AdamW(networks[3:] if head.has_linear_path else networks[3:-1], _RATE, 0),
        _AdamW([gates], _GATE_RATE, 0),
    ]
    live, drop = [*networks, gates], _dropping(dropout, count * batch * WIDTH, source)
    average, (features, targets, counted) = [each.detach().clone() for each in live], read(left_out)
    best, best_step, least = networks, 0, math.inf
    with progress_bar("Training", steps, "steps") as progress:
        for step in range(1, steps + 1):
            inputs, wanted, weights = read(torch.stack([rows.take(batch) for rows in own]))
            outputs = networks.gated(gates[:, families])(inputs, drop)
            (head.losses(outputs, wanted) * weights).mean().backward()
            for optimiser in optimisers:
                optimiser.step(min(1, step / _WARMUP))
            with torch.no_grad():
                lerp_each(average, live, max(1 / _AVERAGED_STEPS, 4 / (step + 3)))
            progress.update()
            if step % _CHECK_EVERY and step < steps:
                continue
            now = Networks(*map(torch.clone, average[:-1])).gated(average[-1][:, families])
            if (error := float((head.errors(now(features), targets) * counted).mean())) < least:
                best, best_step, least = now, step, error
            if step - best_step >= max(_PATIENCE, best_step / 2):
                break
    if not best_step:
        raise FloatingPointError("Training diverged. Check the table for infinite values.")
    return best


class _Rows:
    """The chosen rows, epoch after epoch, each in a new order."""

    def __init__(self, chosen: Tensor, source: torch.Generator) -> None:
        self._rows, self._source = chosen.nonzero().flatten(), source
        self._waiting = self._rows[:0]

    def take(self, count: int) -> Tensor:
        while len(self._waiting) < count:
            order = torch.randperm(len(self._rows), generator=self._source)
            self._waiting = torch.cat([self._waiting, self._rows[order]])
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return taken


class _AdamW:
    """torch's kernel without its optimiser, whose first use imports for longer than a fit takes."""

    def __init__(self, weights: Sequence[Tensor], rate: float, decay: float) -> None:
        self._weights = [weight.requires_grad_() for weight in weights]
        self._moments = [[torch.zeros_like(weight) for weight in weights] for _ in range(2)]
        self._count, self._rate = torch.zeros((), dtype=torch.float32), rate
        self._kernel = partial(
            fused_adamw,
            beta1=0.9,
            beta2=0.99,
            weight_decay=decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )

    @torch.no_grad()
    def step(self, share: float) -> None:
        gradients = [weight.grad for weight in self._weights]
        counts = [self._count.add_(1)] * len(gradients)
        self._kernel(self._weights, gradients, *self._moments, [], counts, lr=share * self._rate)
        for weight in self._weights:
            weight.grad = None


def _dropping(rate: float, size: int, source: torch.Generator) -> Callable[[Tensor], Tensor] | None:
    """Each mask is a window on one long draw, as drawing afresh takes longer than a layer does."""
    if not rate:
        return None
    masks = (torch.rand(2 * size, generator=source) >= rate).float() / (1 - rate)

    def drop(values: Tensor) -> Tensor:
        start = int(torch.randint(size, (), generator=source))
        return values * masks[start : start + size].view_as(values)

    return drop
