"""Where the default run's time and disk go, from Snakemake's benchmark files.

`python benchmarks/workflow.py CHECKOUT` first times the default run of another checkout.
"""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from stopwatch import timed

COMMAND = [sys.executable, "-c", "from sigmahat.cli import main; main()", "run"]


def measure(checkout, folder):
    variables = os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")}
    options = {"cwd": folder, "env": variables, "capture_output": True, "check": True}
    first, again = (timed(lambda: subprocess.run(COMMAND, **options))[0] for _ in range(2))
    files = [path.lstat() for path in Path(folder).rglob("*")]
    on_disk = sum({state.st_ino: 512 * state.st_blocks for state in files}.values()) / 1e6
    print(
        f"{checkout}: {first:.1f} s, and {again:.1f} s with nothing to do. {on_disk:.0f} MB on "
        f"disk, or {sum(state.st_size for state in files) / 1e6:.0f} MB counting each hard link."
    )


def seconds_by_rule(folder):
    seconds = Counter()
    for file in Path(folder).glob("results/*/benchmarks/**/*.tsv"):
        seconds[file.stem.split("-")[0]] += float(file.read_text().splitlines()[1].split()[0])
    return ", ".join(f"{rule} {taken:.1f}" for rule, taken in seconds.most_common())


if __name__ == "__main__":
    print(f"{len(os.sched_getaffinity(0))} cores")
    for checkout in (*map(Path, sys.argv[1:]), Path(__file__).parents[1]):
        with TemporaryDirectory() as folder:
            measure(checkout, folder)
            print(seconds_by_rule(folder))
