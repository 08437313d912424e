"""The LeNet of Nilsen et al.: 93,322 weights on MNIST and 122,570 on CIFAR-10."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from sigmahat.models.initialisation import initialise
from sigmahat.models.sources import LENET_SIDE


class LeNet(nn.Module):
    def __init__(self, input_shape: Sequence[int], outputs: int) -> None:
        super().__init__()
        if len(input_shape) != 3 or min(input_shape[1:]) < LENET_SIDE:
            raise ValueError(
                "lenet needs images [channels, height, width] of at least 18 × 18 pixels, not "
                f"{list(input_shape)}. Use the model mlp."
            )
        rows, columns = (((side - 2) // 2 - 2) // 2 for side in input_shape[1:])
        self.height, self.width = 4 * rows + 6, 4 * columns + 6
        self.conv1 = nn.Conv2d(input_shape[0], 32, 3)
        self.conv2 = nn.Conv2d(32, 64, 3)
        self.conv3 = nn.Conv2d(64, 64, 3)
        self.fc1 = nn.Linear(64 * (rows - 2) * (columns - 2), 64)
        self.fc2 = nn.Linear(64, outputs)

    def forward(self, images: Tensor) -> Tensor:
        # The same function with less work: pooling would discard the border that is cropped here,
        # and ReLU commutes with max-pooling, so it runs on a quarter of the values.
        x = images[:, :, : self.height, : self.width]
        x = max_pool2d(self.conv1(x), 2).relu()
        x = max_pool2d(self.conv2(x), 2).relu()
        x = self.conv3(x).relu()
        return self.fc2(self.fc1(x.flatten(1)).relu())


def lenet(input_shape: Sequence[int], outputs: int, init: str = "he") -> nn.Module:
    return initialise(LeNet(input_shape, outputs), init)
