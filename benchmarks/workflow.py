"""Where the default run's time goes, from its jobs' logs."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from stopwatch import timed

if __name__ == "__main__":
    cores = len(os.sched_getaffinity(0))
    command = [sys.executable, "-c", "from sigmahat.cli import main; main()", "run"]
    with TemporaryDirectory() as folder:
        first, again = (
            timed(lambda: subprocess.run(command, cwd=folder, capture_output=True, check=True))[0]
            for _ in range(2)
        )
        seconds = Counter()
        for log in Path(folder).glob("results/*/logs/*"):
            for name, taken in re.findall(r"^(\w+) took ([\d.]+) s", log.read_text(), re.MULTILINE):
                seconds[name] += float(taken)
    seconds["train"] -= seconds["MLflow"]
    tracking = seconds.pop("MLflow") + seconds.pop("track")
    print(f"{first:.1f} s on {cores} cores, and {again:.1f} s with nothing to do")
    print(
        "Core-seconds:", ", ".join(f"{name} {taken:.1f}" for name, taken in seconds.most_common())
    )
    rest = cores * first - seconds.total() - tracking
    for name, taken in (("Tracking", tracking), ("Start-up, scheduling and idle cores", rest)):
        print(f"{name}: {taken:.1f} core-seconds, {taken / (cores * first):.0%}")
