"""Each bootstrap replicate's predictions on the test set."""

import torch

from sigmahat.core import storage
from sigmahat.pipeline.compute import Stopwatch, claimed_device, describe
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan


def run(plan: Plan, population: str, pack: str) -> None:
    with claimed_device(plan.study.compute) as device:
        materials, watch = Materials.of(plan, device), Stopwatch(device)
        ensemble, test = materials.saved(plan, population, pack), materials.test.inputs
        mean = ensemble.likelihood.mean
        with watch.phase("predict_test_s"):
            means = torch.stack([mean(raw) for raw in ensemble.member_outputs(test)])
        if population == "drwi":  # the timing table alone needs the training set
            train = materials.train.inputs
            with watch.phase("predict_train_s"):
                for raw in ensemble.member_outputs(train):
                    mean(raw)
        per_member = {name: total / len(means) for name, total in watch.seconds.items()}
        header = plan.header("predict_members") | {"device": describe(device), **per_member}
    arrays = {"means": means.float().numpy()}
    storage.write(plan.member_predictions(population, pack), header, arrays)
