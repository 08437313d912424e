"""Error bars for a last dense layer, whose Jacobian row is its input ⊗ a direction in its outputs.
That takes no backward pass, so it can be exported."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from sigmahat.core.calls import is_scripted
from sigmahat.core.closeness import are_close
from sigmahat.core.deployment import raw_outputs
from sigmahat.core.inputs import Inputs, tensors_in
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.network import trainable
from sigmahat.core.turns import own_turn
from sigmahat.delta.quadratic_forms import QuadraticForm
from sigmahat.delta.rows import as_row

_STEP = 2**-12


def mean_directions(likelihood: Likelihood, raw: Tensor) -> tuple[Tensor, Tensor]:
    """The means' derivatives by the raw outputs [D, n, width], each divided by its scale [n, D],
    or the tiniest would underflow in the network's precision."""
    raw = raw.double()
    columns = torch.arange(likelihood.mean(raw).shape[1], device=raw.device)
    directions = likelihood.mean_jacobian(raw, columns[:, None].expand(-1, raw.shape[0]))
    scales = directions.abs().amax(2) + raw.new_tensor(1e-300)
    return directions / scales[..., None], scales.T


class LastLayer(nn.Module):
    tail: Tensor
    """[width, the layer's outputs]: the derivative of whatever follows it, such as a rescaling."""

    form: QuadraticForm

    def __init__(self, network: nn.Module, name: str, likelihood: Likelihood) -> None:
        super().__init__()
        self.network, self.name, self.likelihood = network, name, likelihood
        layer = network.get_submodule(name)
        self.has_bias = "bias" in trainable(layer)
        self.register_buffer("tail", None)

    @classmethod
    def find(cls, network: nn.Module, likelihood: Likelihood, probe: Inputs) -> Self | None:
        """If the weights with error bars are those of such a layer, and this proves right on it."""
        if is_scripted(network):
            return None
        name, _, first = next(iter(chosen := trainable(network))).rpartition(".")
        layer = network.get_submodule(name)
        if type(layer) is not nn.Linear or first != "weight" or len(chosen) > len(trainable(layer)):
            return None
        if all((each == each[0]).all() for each in tensors_in(probe)):
            raise ValueError("The sample needs two or more different rows to try the model on.")
        found = cls(network, name, likelihood)
        raw, calls = found._run(probe)
        if len(calls) != 1 or calls[0][0].shape != (len(raw), layer.weight.shape[1]):
            return None
        slopes = (_grad(each, [calls[0][1]])[0][0] for each in raw[0].flatten())
        found.tail = torch.stack(list(slopes))
        return found.requires_grad_(False) if found._is_right(probe) else None

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        raw, calls = self._run(inputs)
        features, directions, scales = self._factors(raw, calls[0][0])
        return raw, scales, self.form.of_products(features, directions)

    def _run(
        self, inputs: Inputs, change: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The raw outputs, and the layer's input and output in each of its calls."""
        calls = []

        def note(_: nn.Module, given: tuple[Tensor], output: Tensor) -> Tensor:
            calls.append((given[0], output))
            return change(output) if change else output.clone()  # the rest may work in place

        with own_turn(), self.network.get_submodule(self.name).register_forward_hook(note):
            return raw_outputs(self.network, inputs, self.likelihood), calls

    def _factors(self, raw: Tensor, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The layer's inputs [n, I], directions in its outputs [n, D, O], and their scales."""
        directions, scales = mean_directions(self.likelihood, raw.flatten(1))
        features = nn.functional.pad(features, (0, int(self.has_bias)), value=1)
        return features, (directions.to(raw.dtype) @ self.tail).transpose(0, 1), scales

    def _is_right(self, probe: Inputs) -> bool:
        """Against autograd, with outputs far from the probe's, where a tail that bends shows it."""
        generator = torch.Generator().manual_seed(0)

        def noise(like: Tensor) -> Tensor:
            return torch.randn(like.shape, generator=generator).to(like)

        def shaken(reach: float, outputs: Tensor) -> Tensor:
            return outputs + reach * noise(outputs) * (1 + outputs.detach().abs())

        weights = list(trainable(self.network).values())
        for reach in (0, 1, 10):
            raw, calls = self._run(probe, partial(shaken, reach))
            with torch.no_grad():
                features, directions, _ = self._factors(raw, calls[0][0])
                mix = noise(directions[..., 0])
                found = features.T @ (mix[..., None] * directions).sum(1)
                along = mean_directions(self.likelihood, raw.flatten(1))[0] * mix.T[..., None]
            expected = as_row(_grad((raw.flatten(1) * along.sum(0)).sum(), weights))
            if not are_close(found.flatten(), expected, 1e-4):
                return False
        return True


class LastLayerByDraws(LastLayer):
    """For very many outputs, with the draws that `predict` uses."""

    draws: Tensor
    """[draws, the layer's inputs, its outputs]"""

    def keep(self, rows: Tensor) -> Self:
        self.register_buffer("draws", rows.view(len(rows), -1, self.tail.shape[1]))
        return self

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        raw, calls = self._run(inputs)
        family, flat = self.likelihood, raw.flatten(1).double()
        features = nn.functional.pad(calls[0][0], (0, int(self.has_bias)), value=1)
        # No tracer follows a derivative, and in float64 a difference is as good.
        steps = (features @ self.draws.to(features) @ self.tail.T).double() * _STEP
        moved = (family.mean(flat + steps) - family.mean(flat - steps)) / (2 * _STEP)
        scales = torch.ones_like(mean := family.mean(flat))
        if family.classifies:  # next to one, a probability has no digits left for the difference
            scales = family.noise_variance(flat) + 1e-10 * mean + flat.new_tensor(1e-100)
        return raw, scales, (moved / scales).square().sum(0)


def _grad(total: Tensor, by: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(total, by, retain_graph=True, materialize_grads=True)
