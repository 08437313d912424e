"""One run of the workflow: its claim on the studies' folders, and what it hands to its jobs."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from sigmahat.core import storage
from sigmahat.pipeline.plan import Plan

_PLANS = "SIGMAHAT_PLANS"
_held: list[FileLock] = []


def begin(plans: Sequence[Plan], plan_file: str) -> None:
    """The system frees these locks when the process ends, however it ends."""
    for plan in plans:
        lock = FileLock(plan.work / "lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise BlockingIOError(
                f"Another run is working on {plan.folder}. Wait for it to end, or stop it, or "
                "give this study another name."
            ) from None
        _held.append(lock)
    for plan in plans:
        for folder in (plan.folder, plan.work):  # the latter may be a link to a larger disk
            storage.remove_scratch(folder)
        plan.save(plan_file)
    os.environ[_PLANS] = json.dumps([str(Path(plan.saved_in, plan_file)) for plan in plans])


def inherited_plans() -> list[Plan]:
    """A cluster's node reads the Snakefile too, and might plan otherwise than the run did."""
    paths = json.loads(os.environ.get(_PLANS, "[]"))
    return [Plan.model_validate_json(Path(path).read_bytes()) for path in paths]
