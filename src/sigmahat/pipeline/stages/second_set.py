"""Images of another data set, as unfamiliar inputs. Fetched early, in case that fails."""

import torch

from sigmahat.core import storage
from sigmahat.evaluate.shifts import resembling
from sigmahat.pipeline.data_config import Data
from sigmahat.pipeline.plan import Plan
from sigmahat.pipeline.stages import prepare

IMAGES = 2000


def run(plan: Plan) -> None:
    name, encoder = plan.study.unfamiliar, prepare.prepared(plan).encoder
    shape = encoder.input_shape
    remedy = "To do without unfamiliar inputs, set `quality: {unfamiliar: none}`."
    if len(shape) != 3:
        raise ValueError(f"{name} has images, and these inputs have shape {shape}. {remedy}")
    if encoder.feature_mean.any():
        raise ValueError(f"{name} has pixels from 0 to 1, and these are standardised. {remedy}")
    try:
        images = Data(source=name).read("categorical", 0).scaled("test")[0][:IMAGES]
    except OSError as error:
        raise OSError(f"{error}\n{remedy}") from error
    inputs = resembling(torch.from_numpy(images), shape).numpy()
    storage.write(plan.result("second_set"), plan.header("second_set"), {"inputs": inputs})
