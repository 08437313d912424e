"""Fork a run's local jobs from one process that has their libraries loaded.

Importing torch, Lightning and MLflow takes longer than most jobs. The command that Snakemake starts
only lends its output to the fork and waits. If it or the run is killed, so is the fork.
"""

import atexit
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_ADDRESS = "SIGMAHAT_FORKS"
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def start() -> None:
    """Serve until the calling process ends. Only on Linux is forking with these libraries safe."""
    if sys.platform != "linux":
        return
    folder = tempfile.mkdtemp(prefix="sigmahat-")  # which only this user can enter
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, suppress(OSError):
        listener.bind(address := str(Path(folder, "jobs")))  # fails if the path is very long
        listener.listen(1024)
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            # Neither a thread pool nor CUDA's driver would survive a fork.
            env=os.environ | dict.fromkeys((*_THREADS, "PYTORCH_NVML_BASED_CUDA_CHECK"), "1"),
        )
        atexit.register(server.terminate)
        os.environ[_ADDRESS] = address


def request(arguments: list[str]) -> int | None:
    """The job's exit status, or None if there is nothing to fork from."""
    # A job with several threads needs pools of its own, and is long enough not to mind the wait.
    if _ADDRESS not in os.environ or os.environ.get(_THREADS[0], "1") != "1":
        return None
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        try:
            connection.connect(os.environ[_ADDRESS])
        except OSError:
            return None
        socket.send_fds(connection, [json.dumps(arguments).encode()], [1, 2])
        with suppress(ConnectionError, KeyboardInterrupt):
            if status := connection.recv(1):
                return status[0]
    print("The job was killed. If it ran out of memory, lower --cores.", file=sys.stderr)
    return 1


def _serve(listener: socket.socket) -> None:
    from sigmahat.pipeline.jobs import load_stage

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            message, outputs, _, _ = socket.recv_fds(connection, 2**16, 2)
            if not message:
                continue
            with suppress(Exception):  # the fork will meet the same error, and report it
                load_stage(json.loads(message)[1])
            if not os.fork():
                listener.close()
                _work(connection, json.loads(message), outputs)
            for output in outputs:
                os.close(output)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _work(connection: socket.socket, arguments: list[str], outputs: list[int]) -> NoReturn:
    from sigmahat.pipeline.jobs import run_job

    def end_with_the_command() -> None:
        select.select([connection, sys.stdin], [], [])  # the latter closes when the run ends
        os._exit(1)

    status = 1
    try:
        for target, output in enumerate(outputs, start=1):
            os.dup2(output, target)
        threading.Thread(target=end_with_the_command, daemon=True).start()
        status = run_job(*arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
            connection.send(bytes([status]))
        os._exit(status)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
