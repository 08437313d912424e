"""Run one job of the workflow, in a warm process if the run has one."""

import os
import sys

from sigmahat.study import forks

if __name__ == "__main__":
    status = forks.request(sys.argv[1:])
    if status is None:
        from sigmahat.study.runner import run_job

        status = run_job(sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # all is on disk, and unloading torch would take most of a second
