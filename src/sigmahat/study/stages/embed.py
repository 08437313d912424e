"""Run a pretrained backbone over a study's photos once, for all its splits and methods."""

import shutil
from pathlib import Path

import torch

from sigmahat.data.backbone import FOLDER, Backbone
from sigmahat.data.backbone_files import backbone_files
from sigmahat.data.images import labelled_images
from sigmahat.data.limits import require_room
from sigmahat.data.sources import source_path
from sigmahat.serving.folder import replacing
from sigmahat.study.devices import claimed_device
from sigmahat.study.job import Job


def run(job: Job, features: Path) -> None:
    data, kept = job.split.study.data, features.with_name(FOLDER)
    assert data.backbone
    photos = labelled_images(source_path(data.source), data.settings)
    with replacing(kept.absolute()) as scratch:  # predictors get these, whatever the hub has later
        for file in backbone_files(data.backbone):
            shutil.copyfile(file, scratch / file.name)
    workers = torch.get_num_threads()
    torch.set_num_threads(1)  # a batch to each thread is faster, and decodes side by side too
    with claimed_device(job.study.compute) as device:
        backbone = Backbone(kept, data.backbone, device)
        require_room(f"The features of {data.source}", 4 * len(photos.paths) * backbone.width)
        found = backbone.features(photos.paths, photos.deep_bits, workers)
    job.write(features, {}, {"features": found})
