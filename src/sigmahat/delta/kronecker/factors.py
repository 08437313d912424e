"""The derivatives by each weight, left as the factors that the tape saw where it saw any.

Each kind gives the rows whose second moments make its axes' bases, and rotates into those. A
layer's inputs count by the length of their output's gradient, so padding plays no part.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sigmahat.delta.derivatives import Pullback
from sigmahat.delta.kronecker.basis import AXES, Basis, Shape, along
from sigmahat.delta.kronecker.squares import Lookups, Products, Rotated, Whole
from sigmahat.delta.layer_calls import LayerCall
from sigmahat.delta.tape import Use

_PATCHES_FIRST = 1.5  # rotating whole derivatives moves more memory for each multiply-add
_CHANNELS_FOR_KERNEL = 8  # enough to show how neighbouring positions go together


@dataclass(frozen=True)
class Plain:
    """Of any weight: biases, normalisations, tied weights, and all that is off the tape."""

    shape: Shape
    values: Tensor
    """[R, n, size]"""

    def dense(self) -> Tensor:
        return self.values

    def samples(self) -> dict[str, Tensor]:
        values = self.shape.from_rows(self.values)
        return {name: along(name, values) for name in AXES if getattr(self.shape, name) > 1}

    def rotated(self, basis: Basis) -> Rotated:
        return Whole(basis.to_basis(self.values).unflatten(1, self.values.shape[:2]))


@dataclass(frozen=True)
class Product:
    """Of a dense layer or a convolution."""

    shape: Shape
    call: LayerCall
    gradients: Tensor
    """[R, n, positions, groups · outputs]"""

    def dense(self) -> Tensor:
        patches, gradients = self._patches(self._inputs).flatten(3), self._by_group(self.gradients)
        products = [patches.mT @ each for each in gradients.unbind(1)]
        return torch.stack(products).movedim(1, 3).flatten(2)

    def samples(self) -> dict[str, Tensor]:
        inputs, lengths = self._inputs, self.gradients.norm(dim=3).norm(dim=0)
        found = {"outputs": self._by_group(self.gradients).flatten(1, 3)}
        if self.shape.kernel > 1:
            few = inputs[..., :: math.ceil(inputs.shape[-1] / _CHANNELS_FOR_KERNEL)]
            windows = self.call.windows(few)[0].reshape(*lengths.shape, self.shape.kernel, -1)
            found["kernel"] = (windows * lengths[..., None, None]).mT.flatten(0, 2)[None]
        if self.call.function is not functional.linear:  # patches would repeat each position
            lengths = lengths.norm(dim=1, keepdim=True)
        inputs = inputs.reshape(len(inputs), -1, inputs.shape[-1]) * lengths[..., None]
        return found | {"inputs": self._by_group(inputs).flatten(1, 2)}

    def rotated(self, basis: Basis) -> Rotated:
        directions, _, positions, _ = self.gradients.shape
        _, kernel, inputs, outputs = self.shape
        by_position = inputs * (basis.cost("inputs") + kernel * basis.cost("kernel"))
        by_position += directions * outputs * basis.cost("outputs")
        afterwards = directions * kernel * inputs * outputs * basis.cost(*AXES)
        if basis.shape != self.shape or _PATCHES_FIRST * afterwards < positions * by_position:
            return Plain(basis.shape, self.dense()).rotated(basis)
        # Channels are rotated before the patches repeat them.
        patches = self._patches(self._turned(basis, "inputs", self._inputs))
        turned = basis.turned("kernel", patches.flatten(1, 2)[..., None])
        gradients = self._by_group(self._turned(basis, "outputs", self.gradients))
        return Products(turned.reshape(*patches.shape[:3], -1), gradients)

    @property
    def _inputs(self) -> Tensor:
        return self.call.by_position(self.call.inputs)

    def _by_group(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (self.shape.groups, -1)).movedim(-2, 0)

    def _turned(self, basis: Basis, name: str, values: Tensor) -> Tensor:
        if name not in basis.axes:
            return values
        rotated = basis.axes[name].rotated(self._by_group(values.reshape(-1, values.shape[-1])))
        return rotated.movedim(0, 1).reshape(values.shape)

    def _patches(self, inputs: Tensor) -> Tensor:
        """[groups, n, positions, kernel, inputs]"""
        windows = self._by_group(self.call.windows(inputs)[0])
        return windows.reshape(*windows.shape[:2], -1, self.shape.kernel, self.shape.inputs)


@dataclass(frozen=True)
class Embedding:
    shape: Shape
    lookups: Lookups

    @classmethod
    def of(cls, shape: Shape, call: LayerCall, gradients: Sequence[Tensor]) -> "Embedding":
        count, tokens = len(call.inputs), shape.outputs
        ids = call.inputs.reshape(count, -1).long()
        keys = ids + tokens * torch.arange(count, device=ids.device)[:, None]
        keys, places = keys.flatten().unique(return_inverse=True)
        each = torch.stack(list(gradients)).view(len(gradients), -1, shape.inputs)
        values = each.new_zeros(len(each), len(keys), shape.inputs).index_add_(1, places, each)
        if (padding := call.arguments.get("padding_idx")) is not None:
            values[:, keys % tokens == padding % tokens] = 0
        return cls(shape, Lookups(count, keys // tokens, keys % tokens, values))

    def dense(self) -> Tensor:
        own = self.lookups
        table = own.values.new_zeros(len(own.values), own.count, *self.shape[2:])
        table.mT[:, own.examples, own.tokens] = own.values
        return table.flatten(2)

    def samples(self) -> dict[str, Tensor]:
        return {"inputs": self.lookups.values.flatten(0, 1)[None]}

    def rotated(self, basis: Basis) -> Rotated:
        if set(basis.axes) != {"inputs"}:  # the fit saw this weight used in another way
            return Plain(basis.shape, self.dense()).rotated(basis)
        own, values = self.lookups, basis.axes["inputs"].rotated(self.samples()["inputs"])
        return Lookups(own.count, own.examples, own.tokens, values.view_as(own.values))


Factors = Plain | Product | Embedding


def factors_by_weight(
    pullback: Pullback, directions: Tensor, weights: Sequence[Tensor]
) -> Iterator[tuple[int, Factors]]:
    """With its number, for each weight that the outputs depend on."""
    if pullback.uses is None:
        rows = pullback(directions).by_weight(weights)
        return enumerate(map(Plain, map(Shape.of, weights), rows))
    return factors_of_uses(pullback.uses(directions), weights)


def factors_of_uses(uses: list[Use], weights: Sequence[Tensor]) -> Iterator[tuple[int, Factors]]:
    own = defaultdict(list)
    for call, gradients in uses:
        for slot, number in call.weights.items():
            own[number].append((call, slot, gradients))
    # One weight at a time, so that each layer's gradients are freed when it is done.
    return ((number, _of_all(weights[number], own.pop(number))) for number in list(own))


def _of_all(weight: Tensor, uses: Sequence[Any]) -> Factors:
    first, *others = (_of_one(weight, *use) for use in uses)
    return Plain(first.shape, sum((e.dense() for e in others), first.dense())) if others else first


def _of_one(
    weight: Tensor, call: LayerCall, slot: int | str, gradients: Sequence[Tensor]
) -> Factors:
    if call.groups and slot in (1, "weight") and weight.ndim > 1:
        flat = list(map(call.flattened, gradients))
        stacked = torch.stack(flat) if len(flat) > 1 else flat[0][None]
        return Product(Shape.of(weight, call.groups), call, stacked)
    if call.function is functional.embedding and not call.arguments.get("scale_grad_by_freq"):
        return Embedding.of(Shape.of(weight), call, gradients)
    return Plain(Shape.of(weight), call.dense(slot, gradients))
