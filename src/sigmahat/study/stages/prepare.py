"""Read a split's data once, downloading them if need be, for all later jobs."""

import math
from pathlib import Path

import numpy as np

from sigmahat.core import storage
from sigmahat.data.class_weights import weighted_by_class
from sigmahat.data.readers import read_splits
from sigmahat.data.splits import Splits
from sigmahat.study.job import Job
from sigmahat.study.keys import data_digest


def run(job: Job, data: Path, features: Path | None = None) -> None:
    split, study = job.split, job.split.study
    source, settings = study.data.source, study.data.settings
    found = storage.read(features).arrays["features"] if features else None
    splits = read_splits(source, study.likelihood, settings, study.seed, split.repeat, found)
    header: dict[str, object] = {}
    if split.withholds_classes:
        splits, header = _without_some_classes(splits)
    elif not split.repeat:
        for note in splits.notes:
            job.tell(note)
    if settings.class_weight:
        splits = weighted_by_class(splits, settings.class_weight)
    stored = splits.stored()
    job.write(data, stored.header | header | {"digest": data_digest(job.split)}, stored.arrays)


def _without_some_classes(splits: Splits) -> tuple[Splits, dict[str, object]]:
    """The rarest fifth, so that most rows stay. The model keeps its outputs for them, unused."""
    present, counts = np.unique(splits.y_train, return_counts=True)
    withheld = present[np.argsort(counts, kind="stable")][: math.ceil(len(present) / 5)]
    kept, unknown = ~np.isin(splits.y_train, withheld), np.isin(splits.y_test, withheld)
    fewer = splits.training_on(kept)
    if len(present) > 2 and 0 < unknown.sum() < len(unknown):
        return fewer, {"withheld": withheld.tolist()}
    return fewer, {"empty": True}
