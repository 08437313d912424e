"""What a study asks of its machines, decided without loading torch."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from sigmahat.core.memory import DEFAULT_GB_ON_CPU

if TYPE_CHECKING:
    from sigmahat.study.config.study import Study

_PACK_ON_GPU = 50  # a job divides its pack into stacks that fit in the memory
_PACK_ON_CPU = {"mlp": 50, "lenet": 5}  # a CPU stacks the one, and trains the other one at a time
_PACK_OTHERWISE = 10

_BASE_GB = 4


def gpus_here() -> int:
    count = len(list(Path("/dev").glob("nvidia[0-9]*")))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return count
    return min(count, sum(name not in ("", "-1") for name in visible.split(",")))


def usual_pack_size(study: Study, networks: int) -> int:
    compute = study.compute
    gpus = 0 if compute.device == "cpu" else gpus_here()
    if gpus or compute.device == "cuda":  # a cluster's GPUs are not here
        return compute.pack_size or min(_PACK_ON_GPU, math.ceil(networks / max(1, gpus)))
    return compute.pack_size or _PACK_ON_CPU.get(study.model.source, _PACK_OTHERWISE)


def megabytes(study: Study, holds_fits: bool) -> int:
    fits = 2 * (study.compute.memory_gb or DEFAULT_GB_ON_CPU)
    return round(1000 * (_BASE_GB + holds_fits * fits))
