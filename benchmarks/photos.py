"""`init`, `run` and `predict` on CIFAR-10 images saved as 224-pixel JPEGs.

`python benchmarks/photos.py [--cores 2] [--backbone NAME]`. The 500 images are the first 50 of each
class in CIFAR-10's test set. The settings of `init` were chosen on `--part train`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image

from sigmahat.data.readers import read_splits

PER_CLASS, SIDE = 50, 224


def write_photos(part: str) -> None:
    cifar = read_splits("cifar10")
    images, labels = getattr(cifar, f"x_{part}"), getattr(cifar, f"y_{part}")
    for label, name in enumerate(cifar.encoder.class_names):
        Path("photos", name).mkdir(parents=True)
        for row in np.flatnonzero(labels == label)[:PER_CLASS]:
            photo = Image.fromarray(images[row].transpose(1, 2, 0)).resize((SIDE, SIDE))
            photo.save(f"photos/{name}/{row}.jpg", quality=90)


def measure(label: str, *arguments: str) -> None:
    """Jobs are forked by a server, so rusage would miss them. Their CPU time is sampled."""
    command = [sys.executable, "-c", "from sigmahat.cli import main; main()", *arguments]
    start, spent = time.perf_counter(), {}
    process = psutil.Popen(command)
    while process.poll() is None:
        with suppress(psutil.Error):
            for each in (process, *process.children(recursive=True)):
                spent[each.pid] = sum(each.cpu_times()[:2])
        with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            process.wait(0.1)
    if process.returncode:
        sys.exit(f"{label} failed.")
    print(f"{label}: {time.perf_counter() - start:.1f} s, {sum(spent.values()):.1f} CPU seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", default="2")
    parser.add_argument("--backbone", help="or none, for pixels; default: that of init")
    parser.add_argument("--part", choices=("train", "test"), default="test")
    parser.add_argument("--folder", help="an empty one to work in; default: a temporary one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(options.folder or folder)
        write_photos(options.part)
        measure(
            "init", "init", "photos", *(["--backbone", options.backbone] * bool(options.backbone))
        )
        measure("run", "run", "--cores", options.cores, "--configfile", "photos.yaml")
        os.environ["HF_HUB_OFFLINE"] = "1"
        measure("predict 50", "predict", "results/photos", "photos/cat", "--out", "cats.csv")
        scores = pd.read_csv("results/photos/tables/quality.csv")
        print(scores.pivot_table("value", "method", "metric")[["accuracy", "nll"]].round(3))


if __name__ == "__main__":
    main()
