"""Fork a run's local jobs from processes that have their libraries loaded.

Importing torch, Lightning and MLflow takes longer than most jobs. The command that Snakemake starts
only lends its output to the fork and waits. If it or the run is killed, so is the fork. One process
serves the stages that need torch and another the rest, so that their libraries load side by side.
"""

import json
import os
import signal
import socket
import sys
from contextlib import suppress

ADDRESS = "SIGMAHAT_FORKS"
THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
WITHOUT_TORCH = ("prepare", "summarise", "draw", "report", "track", "follow")


def request(arguments: list[str]) -> int | None:
    """The job's exit status, or None if there is nothing to fork from."""
    # A job with several threads needs pools of its own, and is long enough not to mind the wait.
    if ADDRESS not in os.environ or os.environ.get(THREADS[0], "1") != "1":
        return None
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(f"{os.environ[ADDRESS]}/{int(arguments[0] in WITHOUT_TORCH)}")
        except OSError:
            return None
        with suppress(ConnectionError):
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no message from each job
            socket.send_fds(connection, [b" "], [1, 2])
            connection.sendall(json.dumps(arguments).encode() + b"\n")
            if status := connection.recv(1):
                return status[0]
    print("The job was killed. If it ran out of memory, lower --cores.", file=sys.stderr)
    return 1
