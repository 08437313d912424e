"""The whole Hessian of a model whose weights all belong to dense layers: one backward pass for
each unit, where products with vectors would take about three for each eigenpair."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sigmahat.core.examples import Examples
from sigmahat.core.progress import progress_bar
from sigmahat.delta.layer_calls import LayerCall
from sigmahat.delta.problem import Problem
from sigmahat.delta.tape import Tape, UnsupportedError
from sigmahat.delta.unit_matrix import (
    EXAMPLES_AT_ONCE,
    Layer,
    UnitMatrix,
    dense_layers,
    work_per_example,
)

# About what a second backward pass costs for one example, in multiply-adds.
_PER_WEIGHT, _PER_UNIT = 6, 500


def is_quicker_by_units(problem: Problem, rank: int) -> bool:
    if not (layers := dense_layers(problem.derivatives.layout)):
        return False
    count, size = len(problem.examples), problem.derivatives.size
    units, products = sum(layer.units for layer in layers), min(size, 3 * rank + 64)
    one_pass = count * (_PER_WEIGHT * size + _PER_UNIT * units)
    work = count * work_per_example(layers) + units * one_pass + products * size**2
    return work < products * one_pass


def hessian_by_units(
    problem: Problem, weights: Sequence[Tensor], loss_of: Callable[[Examples], Tensor]
) -> Tensor:
    """`loss_of` gives a batch's share of the mean loss. Raises `UnsupportedError` if it uses the
    weights in any other way than once each, in dense layers."""
    count, derivatives = len(problem.examples), problem.derivatives
    each = 16 * (derivatives.activation_bytes + derivatives.size)
    size = max(1, min(EXAMPLES_AT_ONCE, problem.chunk_bytes // each))
    expected: list[Layer] = []
    with progress_bar("Curvature", count, "examples") as bar:
        for _, batch in problem.examples.batches(size):
            with Tape(weights, len(batch)) as tape:
                loss = loss_of(batch)
            layers = _layers(tape.calls, weights)
            if not expected:
                expected, matrix = layers, UnitMatrix(layers, weights[0].dtype, weights[0].device)
            if layers != expected:
                raise UnsupportedError("the layers differ from batch to batch")
            _add_batch(matrix, tape.calls, loss)
            bar.update(len(batch))
    return matrix.finished()


def _layers(calls: Sequence[LayerCall], weights: Sequence[Tensor]) -> list[Layer]:
    """In the order in which they ran, so that a unit moves the inputs of later ones only."""
    used = sorted(number for call in calls for number in call.weights.values())
    if used != list(range(len(weights))):
        raise UnsupportedError("a weight is shared or unused")
    layers = []
    for call in calls:
        number, *bias = call.weights.values()
        is_dense = call.function is functional.linear and call.inputs.ndim == 2
        if not is_dense or weights[number].ndim != 2 or bias not in ([], [number + 1]):
            raise UnsupportedError(call.function)
        units, inputs = weights[number].shape
        layers.append(Layer(inputs + len(bias), units, sum(map(torch.numel, weights[:number]))))
    return layers


def _add_batch(matrix: UnitMatrix, calls: Sequence[LayerCall], loss: Tensor) -> None:
    # With Σ u·x added to the loss, at u = 0, the pass that gives a unit's second derivatives also
    # gives how it moves each later input x: as the derivative by u.
    dummies = [torch.zeros_like(call.inputs, requires_grad=True) for call in calls]
    for dummy, call in zip(dummies, calls, strict=True):
        loss = loss + (dummy * call.arguments[0]).sum()
    edges, has_bias = [call.output for call in calls], [len(call.weights) - 1 for call in calls]
    firsts = torch.autograd.grad(loss, edges, create_graph=True)
    gradients = [first.detach().T.contiguous() for first in firsts]
    inputs = [
        functional.pad(call.inputs.T, (0, 0, 0, bias), value=1).contiguous()
        for call, bias in zip(calls, has_bias, strict=True)
    ]
    for layer, unit in matrix.units():
        later = range(layer, len(calls))
        wanted = [*edges[layer:], *dummies[layer + 1 :]]
        total = firsts[layer][:, unit].sum()
        found = torch.autograd.grad(total, wanted, retain_graph=True, allow_unused=True)  # type: ignore[arg-type]
        curvatures = [
            torch.zeros_like(gradients[b]) if each is None else each.T.contiguous()
            for b, each in zip(later, found, strict=False)
        ]
        shifts = [
            None
            if each is None
            else (gradients[b], functional.pad(each.T, (0, 0, 0, has_bias[b])).contiguous())
            for b, each in zip(later, (None, *found[len(later) :]), strict=True)
        ]
        matrix.add(layer, unit, inputs[layer:], curvatures, shifts)
