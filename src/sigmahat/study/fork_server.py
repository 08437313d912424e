"""The warm processes that `forks` asks to run its jobs."""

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
import warnings
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

from sigmahat.study.forks import ADDRESS, THREADS
from sigmahat.study.runner import load_stage, parse, run_job


def start(stages: Collection[str]) -> None:
    """Serve until the calling process ends. Only on Linux is forking with these libraries safe."""
    if sys.platform != "linux":
        return
    folder = os.environ[ADDRESS] = tempfile.mkdtemp(prefix="sigmahat-")  # for this user alone
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for number, early in enumerate([["train"] * ("train" in stages), []]):
        with socket.socket(socket.AF_UNIX) as listener, suppress(OSError):
            listener.bind(f"{folder}/{number}")  # fails if the path is very long
            listener.listen(1024)
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), *early],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                # Neither a thread pool nor CUDA's driver would survive a fork.
                env=os.environ | dict.fromkeys((*THREADS, "PYTORCH_NVML_BASED_CUDA_CHECK"), "1"),
            )
            atexit.register(server.terminate)


def _serve(listener: socket.socket, early: list[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Python counts the idle threads that libraries start as they load.
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    for stage in early:
        with suppress(Exception):
            load_stage(stage)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection, connection.makefile() as message:
            outputs = socket.recv_fds(connection, 1, 2)[1]
            if (line := message.readline()).endswith("\n"):
                with suppress(Exception):  # the fork will meet the same error, and report it
                    job = parse(json.loads(line))[0]
                    load_stage(job.stage)
                    job.confirm()  # so that the forks inherit the digests of the code
                if not os.fork():
                    listener.close()
                    _work(connection, json.loads(line), outputs)
            for output in outputs:
                os.close(output)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _work(connection: socket.socket, arguments: list[str], outputs: list[int]) -> NoReturn:
    def end_with_the_command() -> None:
        select.select([connection, sys.stdin], [], [])  # the latter closes when the run ends
        os._exit(1)

    status = 1
    try:
        for target, output in enumerate(outputs, start=1):
            os.dup2(output, target)
        threading.Thread(target=end_with_the_command, daemon=True).start()
        status = run_job(arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
            connection.send(bytes([status]))
        os._exit(status)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
