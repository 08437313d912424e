"""Start the follower, which keeps MLflow up with training. Training jobs never wait for it."""

import atexit
import os
import shlex
import socket
import subprocess
import sys
from contextlib import suppress

from sigmahat.study.forks import THREADS
from sigmahat.study.graph import Graph, Wildcards

_SECONDS_TO_END_RUNS = 20


def start(graph: Graph) -> None:
    """As a job, so that it shares the fork server's MLflow with `track`."""
    packs = [p for name in graph.studies for split, _, p in graph.untrained(name) if split.is_main]
    command = graph.command("follow")(Wildcards(study=next(iter(graph.studies))), None)
    ours, theirs = socket.socketpair()
    with theirs, suppress(OSError):
        follower = subprocess.Popen(
            [sys.executable, *shlex.split(command)[1:], "--packs", *packs],
            stdout=theirs.fileno(),
            stderr=subprocess.DEVNULL,  # what stops it will stop `track` too, which explains
            env=os.environ | {THREADS[0]: "1"},
            start_new_session=True,  # it has work to do after Ctrl-C
        )
        atexit.register(_stop, follower, ours)


def _stop(follower: subprocess.Popen[bytes], connection: socket.socket) -> None:
    connection.close()
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        follower.wait(_SECONDS_TO_END_RUNS)
    follower.kill()
