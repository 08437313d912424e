"""With this folder on the path, a job meets the fault that FAULT names, at a write that it chooses.

FAULT is [what, a pattern for the file's path, which such write of the job].
"""

import json
import os
import re
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

WHAT, PATTERN, NUMBER = json.loads(os.environ["FAULT"])
writes = []


def fail(scratch):
    if WHAT == "full disk":
        scratch.symlink_to("/dev/full")
    elif WHAT == "interrupt":
        with suppress(FileExistsError):  # one Ctrl-C, though jobs side by side get here
            Path("interrupted").mkdir()
            os.killpg(0, signal.SIGINT)
        time.sleep(60)
    elif WHAT.startswith("pause"):
        Path("paused").touch()
        while Path("paused").exists():
            time.sleep(0.1)
    elif WHAT == "nan":
        sys.modules["sigmahat.ensemble.dense_layers"].Activation.forward = poisoned
    else:
        if WHAT == "kill while writing":
            os.truncate(scratch, scratch.stat().st_size // 2)
        os.killpg(0, signal.SIGKILL)


def poisoned(layer, x):
    """The last member of a stack."""
    layer._inputs = layer._outputs = x.tanh()
    layer._outputs[-1] = float("nan")
    return layer._outputs


def watch(event, arguments):
    if event != "open" or not isinstance(arguments[0], str | Path):
        return
    path, mode = Path(arguments[0]), arguments[1]
    if path.name == "data.npz" and "sigmahat.ensemble.checkpoint" in sys.modules:
        sys.modules["sigmahat.ensemble.checkpoint"].SECONDS_BETWEEN = 0
    if WHAT == "pause while reading":
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        if re.search(PATTERN, str(path)) and "read_npz" in callers and not writes:
            writes.append(path)
            fail(path)
        return
    # A file is opened once to write it, and again to flush it.
    if mode == ("r+" if WHAT == "kill while writing" else "w") and re.search(PATTERN, str(path)):
        writes.append(path)
        if WHAT == "count":
            Path("writes").write_text("|" * len(writes))
        elif len(writes) == NUMBER:
            fail(path)


sys.addaudithook(watch)
