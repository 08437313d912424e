from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sigmahat.delta.second_derivatives import QuickSecondDerivatives

LAYERS = {
    "module": nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)),
    "overlapping": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "dilated": lambda x: torch.max_pool2d(x, (2, 3), 1, dilation=2).relu(),
    "cropped": lambda x: F.max_pool2d(x[:, :, 1:], kernel_size=2),
    "with indices": lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
    "in place": lambda x: F.relu(x, inplace=True),
    "input changed later": lambda x: torch.relu(x) * x.add_(1),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", LAYERS)
def test_products_equal_torchs_own(name, layout):
    convolution = nn.Conv2d(2, 3, 2).double().to(memory_format=layout)
    x, weights = torch.randn(4, 2, 8, 9).double(), list(convolution.parameters())
    tangents = [torch.randn_like(weight) for weight in weights]

    def results(mode):
        with mode:
            outputs = LAYERS[name](convolution(x))
        gradient = torch.autograd.grad(outputs.sin().sum(), weights, create_graph=True)
        return outputs, gradient, torch.autograd.grad(gradient, weights, tangents)

    torch.testing.assert_close(results(QuickSecondDerivatives()), results(nullcontext()))
