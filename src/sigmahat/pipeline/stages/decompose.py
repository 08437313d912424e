"""Fit the Delta method to a pack's networks, once, at the largest K, as far as they can be kept."""

from torch import nn

from sigmahat.core import storage
from sigmahat.core.network import trainable
from sigmahat.delta.estimators import ESTIMATORS
from sigmahat.pipeline.compute import Stopwatch, claimed_device, describe
from sigmahat.pipeline.config import Study
from sigmahat.pipeline.fits import full_fit, is_saved, warm_up
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import Plan, members


def surely_kept(study: Study, network: nn.Module) -> int:
    """The fits that the disk budget holds even in float64 with no unit dead, or the first."""
    matrices = {matrix for name in study.delta.estimators for matrix in ESTIMATORS[name]}
    size = 8 * sum(weight.numel() for weight in trainable(network).values())
    return max(1, int(study.compute.fits_gb * 1e9 / (len(matrices) * study.delta.max_rank * size)))


def run(plan: Plan, pack: str) -> None:
    with claimed_device(plan.study.compute) as device:
        materials = Materials.of(plan, device)
        networks = materials.saved(plan, "delta", pack).networks
        kept = surely_kept(plan.study, networks[0])
        for repetition, network in zip(members(pack), networks, strict=True):
            if repetition >= kept or is_saved(plan, repetition, network):
                continue  # left to predict_delta, or done before this job was interrupted
            watch = Stopwatch(device)
            if not repetition:
                warm_up(materials, network)
            with watch.phase("initial_s"):
                delta = full_fit(materials, network)
            header, arrays = delta.stored()
            cost = watch.seconds | {"device": describe(device)}
            storage.write(plan.delta_fit(repetition), header | cost, arrays)
    storage.write(plan.spectra(pack), plan.header("decompose"), {})
