import json
from pathlib import Path

from torch import nn

from .blocks import Scale


def make(input_shape, outputs):
    width = json.loads(Path("arch.json").read_text())["width"]
    first, last = nn.Linear(input_shape[0], width), nn.Linear(width, outputs)
    return nn.Sequential(first, nn.Tanh(), Scale(), last)
