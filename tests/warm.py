"""The `sigmahat` command, forked from a process that has loaded the libraries.

Importing Snakemake, torch, Lightning and MLflow is most of a small study's time. sigmahat itself is
imported anew for each command, from the test's own copy, and a run has its usual processes.
"""

import atexit
import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["warm_libraries"])


def start(arguments, folder, variables=None, cold=False):
    """Its output and its errors come as one text. `cold` takes a new interpreter, as users do."""
    environment = os.environ | (variables or {})
    if not cold and sys.platform == "linux":
        return _Command(arguments, folder, environment)
    command = [sys.executable, "-c", "from sigmahat.cli import main; main()", *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **output)


class _Command:
    """As much of `subprocess.Popen` as the tests use. It leads a process group of its own."""

    def __init__(self, arguments, folder, environment):
        self.stdout, theirs = _FORKS.Pipe(duplex=False)
        self._process = _FORKS.Process(target=_main, args=(arguments, folder, environment, theirs))
        with patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parent)):  # for the preload
            self._process.start()
        theirs.close()
        self.pid, self.kill = self._process.pid, self._process.kill

    def communicate(self):
        with self.stdout, os.fdopen(self.stdout.fileno(), encoding="utf-8", closefd=False) as file:
            text = file.read()
        self._process.join()
        self.returncode = self._process.exitcode
        return text, None


def _main(arguments, folder, environment, output):
    multiprocessing.set_start_method(None, force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored in a background shell
    os.setsid()
    os.chdir(folder)
    for target in (1, 2):
        os.dup2(output.fileno(), target)
    output.close()
    sys.stdout, sys.stderr = (os.fdopen(n, "w", 1, "utf-8", closefd=False) for n in (1, 2))
    _become_of(environment)
    sys.path[:0] = paths = list(filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)))
    assert "warm_libraries" in sys.modules  # a failed preload is silent
    assert "sigmahat" not in sys.modules
    for path in paths:
        if (hook := Path(path, "sitecustomize.py")).exists():
            exec(compile(hook.read_text(), hook, "exec"), {})
    _fork_the_servers()

    from sigmahat import cli

    cli._become = lambda module, *words: _run_module(module, words)
    sys.argv = ["sigmahat", *arguments]
    try:
        cli.main()
    finally:
        atexit._run_exitfuncs()  # which multiprocessing skips


def _become_of(environment):
    os.environ.clear()
    os.environ.update(environment)


def _run_module(module, arguments):
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
    sys.exit(0)


def _fork_the_servers():
    """Now, before Snakemake has threads. Each waits until `fork_server.start` asks for it."""
    waiting = []
    for _ in range(2):
        ours, theirs = socket.socketpair()
        if not (pid := os.fork()):
            for each in (ours, *(connection for connection, _ in waiting)):
                each.close()
            _stand_by(theirs)
        theirs.close()
        waiting.append((ours, pid))
    unused, start_cold = iter(waiting), subprocess.Popen

    class Popen(start_cold):
        def __new__(cls, command, *more, **options):
            if "sigmahat.study.fork_server" not in command or not (server := next(unused, None)):
                return super().__new__(cls)
            connection, pid = server
            socket.send_fds(connection, [b" "], options["pass_fds"])
            connection.sendall(json.dumps([command, options["env"]]).encode() + b"\n")
            return SimpleNamespace(terminate=lambda: os.kill(pid, signal.SIGTERM))

    subprocess.Popen = Popen


def _stand_by(connection):
    """The connection becomes the server's standard input, which closes when the run ends."""
    try:
        with suppress(KeyboardInterrupt):
            if listeners := socket.recv_fds(connection, 1, 1)[1]:
                command, environment = json.loads(connection.makefile().readline())
                _become_of(environment)
                sys.stdin = connection
                module, _, *stages = command[command.index("-m") + 1 :]
                _run_module(module, [str(listeners[0]), *stages])
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
