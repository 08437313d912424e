"""Whether a classifier's logits have pixels or tokens, and which axis is that of the classes."""

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from sigmahat.core.inputs import Inputs, map_inputs, take_rows, tensors_in
from sigmahat.core.likelihoods import Categorical, Likelihood, PerPosition
from sigmahat.core.network import shaped_outputs


def suited(
    likelihood: Likelihood,
    module: nn.Module,
    inputs: Inputs,
    targets: Tensor | None = None,
    targets_vary: bool = False,
) -> Likelihood:
    """Applied to each pixel or token, if a classifier's outputs have those."""
    if not likelihood.classifies or isinstance(likelihood, PerPosition):
        return likelihood
    if targets is not None and targets.numel() == len(targets) and not targets_vary:
        return likelihood
    outputs = shaped_outputs(module, inputs)
    shape, is_categorical = outputs.shape[1:], isinstance(likelihood, Categorical)
    if shape.numel() == 1 and not targets_vary:
        return likelihood
    if sum(size > 1 for size in shape) < 2 and not targets_vary:
        # One axis of labels may yet be one of tokens, and a lone token leaves one of classes.
        tokens_possible = len(shape) == 2 if is_categorical else _has_axis(inputs, max(shape))
        if not (tokens_possible and _growing_axes(module, inputs, shape)):
            return likelihood
    if not is_categorical:
        return PerPosition(likelihood, 1, True, len(shape))
    last = _classes_come_last(module, inputs, outputs, targets)
    return PerPosition(likelihood, shape[-1 if last else 0], last, len(shape))


def _has_axis(inputs: Inputs, size: int) -> bool:
    return any(size in tensor.shape[1:] for tensor in tensors_in(inputs))


def _classes_come_last(
    module: nn.Module, inputs: Inputs, outputs: Tensor, targets: Tensor | None
) -> bool:
    """torch's losses want [n, classes, …], and a dense layer over tokens gives [n, …, classes]."""
    shape = outputs.shape[1:]
    if targets is not None and (fits := _fitting_axes(shape, targets)) != {0, -1}:
        return fits == {-1}
    grown = _growing_axes(module, inputs, shape)
    if len(still := {0, len(shape) - 1} - grown) == 1:
        return still != {0}
    widths = {getattr(layer, "out_features", None) for layer in module.modules()}
    channels = {getattr(layer, "out_channels", None) for layer in module.modules()}
    return shape[-1] in widths and shape[0] not in channels and outputs.stride(-1) == 1


def _fitting_axes(shape: torch.Size, targets: Tensor) -> set[int]:
    """Which of the first and the last could be that of the classes."""
    if targets.shape[1:] == shape:  # soft labels
        sums = {0: targets.sum(1).double(), -1: targets.sum(-1).double()}
        return {a for a in sums if ((sums[a] - 1).abs() < 0.02).double().mean() > 0.5} or {0, -1}
    given, first, last = (
        [n for n in each if n > 1] for each in (targets.shape[1:], shape[1:], shape[:-1])
    )
    if given not in (first, last):
        raise ValueError(
            f"The model returns shape {('n', *shape)}, and the targets have "
            f"{('n', *targets.shape[1:])}. Give a class for each pixel or token, or resize the "
            "logits in forward."
        )
    return {axis for axis, rest in ((0, first), (-1, last)) if rest == given}


def _growing_axes(module: nn.Module, inputs: Inputs, shape: torch.Size) -> set[int]:
    """Those of the outputs that follow the inputs' length, height or width."""
    row, grown = take_rows(inputs, slice(1)), set[int]()
    sizes = {(axis, size) for t in tensors_in(row) for axis, size in enumerate(t.shape) if axis}
    for axis, size in sorted(sizes):
        for length in (size // 2, 2 * size)[size < 2 :]:
            with suppress(Exception):  # the user's forward may take one size only
                other = shaped_outputs(
                    module, map_inputs(partial(_resized, axis, size, length), row)
                )
                grown |= {
                    at
                    for at, (a, b) in enumerate(zip(shape, other.shape[1:], strict=True))
                    if a != b
                }
                break
    return grown


def _resized(axis: int, size: int, length: int, tensor: Tensor) -> Tensor:
    if tensor.shape[axis : axis + 1] != (size,):
        return tensor
    return tensor.index_select(axis, torch.arange(length, device=tensor.device) % size)
