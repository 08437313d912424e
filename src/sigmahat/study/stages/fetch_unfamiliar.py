"""Images of another data set, as unfamiliar inputs. Fetched early, in case that fails."""

from pathlib import Path

import torch

from sigmahat.data.readers import read_splits
from sigmahat.data.splits import Splits
from sigmahat.evaluate.shifts import resembling
from sigmahat.study.job import Job

IMAGES = 2000


def run(job: Job, data: Path, images: Path) -> None:
    name, encoder = job.study.unfamiliar, Splits.load(data).encoder
    shape = encoder.input_shape
    remedy = "To do without unfamiliar inputs, set `quality: {unfamiliar: none}`."
    if len(shape) != 3:
        raise ValueError(f"{name} has images, and these inputs have shape {shape}. {remedy}")
    if encoder.feature_mean.any():
        raise ValueError(f"{name} has pixels from 0 to 1, and these are standardised. {remedy}")
    try:
        others = read_splits(name).scaled("test")[0][:IMAGES]
    except OSError as error:
        raise OSError(f"{error}\n{remedy}") from error
    job.write(images, {}, {"inputs": resembling(torch.from_numpy(others), shape).numpy()})
