"""Each bootstrap replicate's predictions on the test set."""

import torch
from torch import Tensor

from sigmahat.core import storage
from sigmahat.core.examples import Inputs
from sigmahat.pipeline.compute import claimed_device, describe
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan


def run(plan: Plan, population: str, pack: str) -> None:
    with claimed_device(plan.study.compute) as device:
        materials = Materials.of(plan, device)
        ensemble = materials.saved(plan, population, pack)

        def means_for(inputs: Inputs) -> Tensor:
            mean = ensemble.likelihood.mean
            return torch.stack([mean(raw).float() for raw in ensemble.member_outputs(inputs)])

        if population == "drwi":  # the timing table has no other
            means, seconds = materials.timed(means_for)
        else:
            means, seconds = means_for(materials.test.inputs), {}
        per_member = {name: total / len(means) for name, total in seconds.items()}
        header = plan.header("predict_members") | {"device": describe(device), **per_member}
    storage.write(plan.member_predictions(population, pack), header, {"means": means.numpy()})
