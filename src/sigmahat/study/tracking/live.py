"""Start the follower, which keeps MLflow up with training. Training jobs never wait for it."""

import atexit
import json
import subprocess
import sys
from contextlib import suppress

from sigmahat.study.graph import Graph

_SECONDS_TO_CLOSE = 20


def start(graph: Graph) -> None:
    packs = {
        study: [str(pack) for split, _, pack in graph.untrained(study) if split.is_main]
        for study in graph.studies
    }
    command = [sys.executable, "-P", "-m", "sigmahat.study.tracking.follower", json.dumps(packs)]
    quiet = subprocess.DEVNULL  # whatever stops it will stop `track` too, which explains
    with suppress(OSError):
        follower = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
        atexit.register(_stop, follower)


def _stop(follower: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        follower.communicate(timeout=_SECONDS_TO_CLOSE)  # which closes its input
    follower.kill()
