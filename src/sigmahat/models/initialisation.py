"""Initial weights of the built-in networks."""

from torch import nn

from sigmahat.core.choices import require_choice
from sigmahat.models.sources import INITIALISATIONS


def initialise(model: nn.Module, scheme: str) -> nn.Module:
    """`torch` keeps PyTorch's own. `he` and the paper's `normal`, N(0, 1), have zero biases."""
    require_choice("init", scheme, INITIALISATIONS)
    if scheme != "torch":
        draw = nn.init.kaiming_normal_ if scheme == "he" else nn.init.normal_
        for name, weight in model.named_parameters():
            (nn.init.zeros_ if name.endswith("bias") else draw)(weight)
    return model
