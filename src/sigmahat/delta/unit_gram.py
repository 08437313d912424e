"""Σ rᵀr for dense layers, with each example's rows summed before the large product."""

import torch
from torch import Tensor

from sigmahat.core.progress import progress_bar
from sigmahat.delta.row_matrix import RowMatrix, column_grid
from sigmahat.delta.unit_matrix import EXAMPLES_AT_ONCE, UnitMatrix, dense_layers, work_per_example


def gram_work(matrix: RowMatrix) -> float | None:
    """The multiply-adds of `gram_by_units`, if it applies and is quicker than row by row."""
    survey = matrix.survey
    layers = dense_layers(survey.layout)
    if not layers or survey.sample or matrix.height < survey.masses.numel():
        return None
    units = sum(layer.units for layer in layers)
    work = len(survey.masses) * work_per_example(layers) + matrix.height * units**2
    return work if work < matrix.height * matrix.width**2 / 2 else None


def gram_by_units(matrix: RowMatrix) -> Tensor | None:
    """None if some batch takes a branch of the model that has other layers."""
    survey, problem = matrix.survey, matrix.survey.problem
    derivatives, (count, per_example) = problem.derivatives, survey.masses.shape
    layers = dense_layers(derivatives.layout)
    assert layers
    gram = UnitMatrix(layers, matrix.dtype, matrix.device)
    floats = matrix.width + 4 * per_example * max(matrix.row_floats, derivatives.width)
    each = 4 * derivatives.activation_bytes + 8 * floats
    size = max(1, min(EXAMPLES_AT_ONCE, problem.chunk_bytes // each))
    with progress_bar("Curvature", count, "examples") as bar:
        for span, loss, pullback in problem.losses(size):
            owners, columns = torch.arange(span.start, span.stop), torch.arange(per_example)
            directions = survey.directions(loss, owners, column_grid(columns, loss.outputs))
            rows = pullback(directions / problem.count**0.5)
            if rows.layout != derivatives.layout:
                return None
            rows = rows.map(lambda factor: factor.to(matrix.dtype).mT.contiguous())
            inputs = [block.factors[0][0] for block in rows.blocks]
            gradients = [block.factors[1] for block in rows.blocks]
            for layer, unit in gram.units():
                own = gradients[layer][:, unit, None]
                curvatures = [(own * other).sum(0) for other in gradients[layer:]]
                gram.add(layer, unit, inputs[layer:], curvatures)
            bar.update(len(owners))
    return gram.finished()
