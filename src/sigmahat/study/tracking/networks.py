"""A run for each network of a pack, whether it is training or trained."""

import json
import math
import tempfile
from contextlib import suppress
from pathlib import Path

from safetensors.numpy import save

from sigmahat.core import storage
from sigmahat.study.population import CURVES, STATISTICS, members
from sigmahat.study.splits import Split
from sigmahat.study.tracking import local_store
from sigmahat.study.tracking.logged import logged_curves
from sigmahat.study.tracking.tracker import LOSS, Tracker

CHECKPOINT = "checkpoint.safetensors"


def mirror_pack(tracker: Tracker, pack: Path) -> bool:
    """Returns whether the pack is trained, and so its runs are complete."""
    population, saved = pack.parent.name, pack / storage.PREDICTOR_FILE
    trained = (pack / STATISTICS).exists()
    columns = storage.read(pack / STATISTICS).arrays if trained else {}
    costs = _history(saved) if saved.exists() else _costs_so_far(pack)
    if not (trained or costs):
        return False
    size, weights = Split(tracker.study).populations[population].size, None
    logged = logged_curves(pack)
    for at, number in enumerate(n for n in members(pack.name) if n < size):
        loss = {step: row[at] for step, row in costs.items() if math.isfinite(row[at])}
        run = tracker.mirror(
            f"network/{pack.parents[1].name}/{population}/{number}",
            f"{population}-{number:03}",
            {"population": population, "member": number},
            {name: column[at] for name, column in columns.items()},
            {LOSS: loss} | logged.get(f"{population}/{number}", {}),
        )
        folder = local_store.folder_of(run.location)
        lost = folder and not (folder / CHECKPOINT).exists()
        if trained and (run.status != "FINISHED" or lost):
            weights = weights or storage.read(saved, only="weights/")
            with tempfile.TemporaryDirectory() as scratch:
                (file := Path(scratch, CHECKPOINT)).write_bytes(
                    save(weights.group(f"weights/{at}"))
                )
                tracker.attach(run, file)
        tracker.set_status(run, "FINISHED" if trained else "RUNNING")
    return trained


def _history(saved: Path) -> dict[int, list[float]]:
    history = storage.read(saved, only="history/").group("history")
    return dict(zip(history["steps"].tolist(), history["costs"].tolist(), strict=True))


def _costs_so_far(pack: Path) -> dict[int, list[float]]:
    costs = {}
    with suppress(FileNotFoundError):
        for line in (pack / CURVES).read_text().splitlines():
            with suppress(ValueError):  # it is being written, or a kill cut it short
                step, costs[step] = json.loads(line)
    return costs
