"""Time `init`, `run` and `predict` on made-up data: `python benchmarks/data.py table 1000000`."""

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

# Little training, so that the figures show what grows with the rows.
BRIEF = [
    "training={steps: 200, l2: 0.001}",
    "bootstrap={replicates: 2}",
    "ensemble={members: 2, hybrid: false}",
    "delta={max_rank: 50}",
]


def write_table(rows: int) -> list[str]:
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(rows, 10)).round(4)).add_prefix("x")
    table["y"] = (np.sin(table.x0) + table.x1 * table.x2 + generator.normal(0, 0.3, rows)).round(4)
    table["town"] = generator.choice([f"town {letter}" for letter in "abcdefgh"], rows)
    table["day"] = np.datetime64("2020-01-01") + generator.integers(0, 1500, rows).astype("m8[D]")
    table.rename(index="row-{}".format).to_csv("data.csv", index_label="id")
    return ["data.csv", "--target", "y"]


def write_images(count: int) -> list[str]:
    generator = np.random.default_rng(0)
    for number in range(count):
        pixels = generator.integers(0, 128, (32, 32, 3), np.uint8)
        pixels[3 * (number % 10) :][:3] += 127
        Path("data", str(number % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"data/{number % 10}/{number}.png", compress_level=1)
    return ["data"]


def measure(label: str, *arguments: str) -> None:
    command = [sys.executable, "-c", "from sigmahat.cli import main; main()", *arguments]
    start, peak = time.perf_counter(), 0
    with Path("output.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:  # jobs are forked by a server, so rusage would miss them
            with suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                family = [parent, *parent.children(recursive=True)]
                peak = max(peak, *(each.memory_info().rss for each in family))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
    if process.returncode:
        sys.exit(Path("output.log").read_text())
    seconds = time.perf_counter() - start
    print(f"{label:<14} {seconds:7.2f} s, largest process {peak / 1e9:.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("table", "images"))
    parser.add_argument("rows", type=int)
    parser.add_argument("--cores", default="all")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = folder
        source = (write_table if options.kind == "table" else write_images)(options.rows)
        run = ["run", "--cores", options.cores, "--configfile", "data.yaml", "--config", *BRIEF]
        measure("--help", "--help")
        measure("init", "init", *source)
        measure("run", *run)
        measure("nothing to do", *run)
        measure(
            "predict", "predict", "results/data/predictors/delta", source[0], "--out", "out.csv"
        )


if __name__ == "__main__":
    main()
