"""Run one job of the workflow: `python -m sigmahat.pipeline PLAN STAGE [WILDCARDS]`."""

import os
import sys

from sigmahat.pipeline import forks

if __name__ == "__main__":
    status = forks.request(sys.argv[1:])
    if status is None:
        from sigmahat.pipeline.jobs import run_job

        status = run_job(*sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # all is on disk, and unloading torch would take most of a second
