"""What a study asks of its machines, decided without loading torch."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sigmahat.delta.estimators import DEFAULT_GB_ON_CPU
from sigmahat.pipeline.config import Study

_PACK_ON_GPU = 50  # a job divides its pack into stacks that fit in the memory
_PACK_ON_CPU = {"mlp": 50, "lenet": 5}  # a CPU stacks the one, and trains the other one at a time
_PACK_OTHERWISE = 10

_NETWORK_GB = 4
# Minutes at the first attempt. A stage that is not listed runs no network.
_MINUTES = {
    **dict.fromkeys(("train", "tune", "withhold", "trial", "fit_hybrid"), 240),
    **dict.fromkeys(("decompose", "predict_delta", "time_delta"), 240),
    **dict.fromkeys(("predict_members", "assess", "export"), 60),
}
_WITHOUT_FITS = ("train", "tune", "predict_members")


def gpus_here() -> int:
    count = len(list(Path("/dev").glob("nvidia[0-9]*")))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return count
    return min(count, sum(name not in ("", "-1") for name in visible.split(",")))


def pack_size(study: Study, population: str) -> int:
    compute, size = study.compute, study.population_sizes()[population]
    if population == "ensemble_tuned":  # its members are tuned together
        return size
    gpus = 0 if compute.device == "cpu" else gpus_here()
    if gpus or compute.device == "cuda":  # a cluster's GPUs are not here
        usual = min(_PACK_ON_GPU, math.ceil(size / max(1, gpus)))
    else:
        usual = _PACK_ON_CPU.get(study.model.source, _PACK_OTHERWISE)
    most = compute.pack_size or usual
    return min(most, compute.delta_pack_size) if population == "delta" else most


def requests(study: Study, stage: str) -> dict[str, int | Callable[..., int]]:
    """A rule's resources on a cluster. Memory and time grow with each attempt."""
    runs_networks = stage in _MINUTES
    holds_fits = runs_networks and stage not in _WITHOUT_FITS
    gigabytes = _NETWORK_GB + holds_fits * 2 * (study.compute.memory_gb or DEFAULT_GB_ON_CPU)

    def growing(first: float) -> Callable[..., int]:
        def request(wildcards: Any, attempt: int) -> int:
            return round(first * attempt)

        return request

    gpu = {"gpu": 1} if runs_networks and study.compute.device == "cuda" else {}
    return {"mem_mb": growing(1000 * gigabytes), "runtime": growing(_MINUTES.get(stage, 30)), **gpu}
