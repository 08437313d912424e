"""Train every method without some classes, and see whether it doubts their test inputs."""

import math
import shutil
from dataclasses import replace

import numpy as np
import torch

import sigmahat.ensemble.trainer  # noqa: F401 (loads Lightning before the job is forked)
from sigmahat.core import storage
from sigmahat.evaluate.metrics import unfamiliarity
from sigmahat.pipeline.compute import claimed_device
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.methods import FreshMethods
from sigmahat.pipeline.plan import Plan


def run(plan: Plan) -> None:
    study, quality = plan.study.model_copy(deep=True), {}
    study.timing.replicates = study.bootstrap.few
    checkpoints = plan.stage_folder("withhold") / "unfinished"
    with claimed_device(study.compute) as device:
        whole = Materials.of(plan, device)
        splits, test = whole.splits, whole.test
        # The rarest fifth, so that most rows stay. The model keeps its outputs for them, unused.
        present, counts = np.unique(splits.y_train, return_counts=True)
        withheld = present[np.argsort(counts, kind="stable")][: math.ceil(len(present) / 5)]
        kept, unknown = ~np.isin(splits.y_train, withheld), np.isin(splits.y_test, withheld)
        if len(present) > 2 and 0 < unknown.sum() < len(unknown):
            fewer = replace(splits, x_train=splits.x_train[kept], y_train=splits.y_train[kept])
            methods = FreshMethods(Materials(study, fewer, device, whole.l2), checkpoints)
            halves = [torch.from_numpy(np.flatnonzero(side)) for side in (~unknown, unknown)]
            for name in study.methods:
                predictor = methods[name]
                known, novel = (predictor.predict(test[rows].inputs) for rows in halves)
                quality[name] = unfamiliarity(known, novel, predictor.likelihood)
    classes = [splits.encoder.class_names[number] for number in withheld] if quality else []
    header = plan.header("withhold") | {"quality": quality, "classes": classes}
    storage.write(plan.result("withhold"), header, {})
    shutil.rmtree(checkpoints, ignore_errors=True)
