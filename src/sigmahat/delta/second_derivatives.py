"""Layers whose second derivative takes less work than by torch's own rules.

For a convolution, torch transposes batch and channels and copies every activation, at twice the
cost. A convolution is linear in its input and in its weight, so each term is again a convolution
or one of its two first derivatives. ReLU and max-pooling have no curvature, yet torch fills and
adds a tensor of zeros for each.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sigmahat.delta.layer_calls import is_plain_convolution

_forward, _backward = torch.ops.aten.convolution, torch.ops.aten.convolution_backward
_RELUS = (functional.relu, torch.relu, Tensor.relu)
_MAX_POOLS = (functional.max_pool2d, torch.max_pool2d)


class QuickSecondDerivatives(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if is_plain_convolution(func, args):
            inputs, weight, bias, stride, padding, dilation, groups = args
            geometry = (stride, padding, dilation, False, [0] * len(stride), groups)
            return _Convolution.apply(inputs, weight, bias, geometry)
        if func in _RELUS and len(args) == 1 and not kwargs.get("inplace"):
            return _relu(args[0])
        if func in _MAX_POOLS and args and args[0].ndim == 4 and args[0].is_cpu:
            return _max_pool(*args, **kwargs)
        return func(*args, **kwargs)


def _relu(inputs: Tensor) -> Tensor:
    """ReLU as a fixed mask."""
    return torch.ops.aten.threshold_backward(inputs, inputs.detach().relu(), 0)


def _max_pool(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Pooling as a fixed choice of elements, in the input's layout."""
    winners = functional.max_pool2d_with_indices(inputs.detach(), *args, **kwargs)[1]
    count, channels, height, width = inputs.shape
    images = torch.arange(count, device=inputs.device).view(-1, 1, 1, 1) * channels * height * width
    planes = torch.arange(channels, device=inputs.device).view(-1, 1, 1)
    if inputs.is_contiguous() or not inputs.is_contiguous(memory_format=torch.channels_last):
        return _chosen(inputs, images + planes * height * width + winners)
    places = images + winners * channels + planes
    return _chosen(inputs.movedim(1, -1), places.movedim(1, -1)).movedim(-1, 1)


def _chosen(values: Tensor, places: Tensor) -> Tensor:
    return values.flatten().index_select(0, places.flatten()).view(places.shape)


class _Convolution(Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Any, geometry: Any) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.geometry = geometry
        return _forward(inputs, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        wanted = list(ctx.needs_input_grad[:3])
        return *_Gradients.apply(gradient, *ctx.saved_tensors, ctx.geometry, wanted), None


class _Gradients(Function):
    @staticmethod
    def forward(
        ctx: Any, gradient: Tensor, inputs: Tensor, weight: Tensor, geometry: Any, wanted: Any
    ) -> Any:
        ctx.save_for_backward(gradient, inputs, weight)
        ctx.set_materialize_grads(False)
        ctx.geometry = geometry
        results = _backward(gradient, inputs, weight, [len(weight)], *geometry, wanted)
        return tuple(each if keep else None for each, keep in zip(results, wanted, strict=True))

    @staticmethod
    def backward(ctx: Any, by_inputs: Any, by_weight: Any, by_bias: Any) -> Any:
        gradient, inputs, weight = ctx.saved_tensors
        by_weight = torch.zeros_like(weight) if by_weight is None else by_weight
        to_gradient = _forward(inputs, by_weight, by_bias, *ctx.geometry)
        wanted = [ctx.needs_input_grad[1], ctx.needs_input_grad[2] and by_inputs is not None, False]
        if by_inputs is not None:
            to_gradient += _forward(by_inputs, weight, None, *ctx.geometry)
        crossed = inputs if by_inputs is None else by_inputs
        results = _backward(gradient, crossed, by_weight, None, *ctx.geometry, wanted)
        to_inputs, to_weight = (results[i] if wanted[i] else None for i in (0, 1))
        return to_gradient, to_inputs, to_weight, None, None
