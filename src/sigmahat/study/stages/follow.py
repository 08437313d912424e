"""No rule's job: mirror packs while they train, and end the runs that are interrupted."""

import select
import sys
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

from sigmahat.study.config.study import Study
from sigmahat.study.job import Job, studies_of_this_run
from sigmahat.study.population import CURVES, STATISTICS, members
from sigmahat.study.tracking import local_store
from sigmahat.study.tracking.networks import mirror_pack
from sigmahat.study.tracking.tracker import Tracker


def run(job: Job, packs: list[Path]) -> None:
    """Until the run closes the other end of the output. `track` makes up for any failure."""
    studies = studies_of_this_run()
    followers = [_follow(study, packs) for study in studies]
    while not select.select([sys.stdout], [], [], 0.5)[0]:
        for follower in followers:
            with suppress(Exception):
                next(follower, None)
    for study, follower in zip(studies, followers, strict=True):
        follower.close()
        if local_store.unfinished(study.name).exists():
            with suppress(Exception), local_store.turn(study.name):
                Tracker(study).close()


def _follow(study: Study, packs: list[Path]) -> Generator[None, None, None]:
    """Yields after each look at the study's packs."""
    with local_store.turn(study.name):
        # While one of these is untrained, `track` has not begun. From now on it will wait.
        packs = [p for p in packs if study.folder in p.parents and not (p / STATISTICS).exists()]
        tracker, due = None, dict[Path, float]()
        while packs:
            yield
            for pack in list(packs):
                if (pack / CURVES).exists():
                    due.setdefault(pack, time.monotonic() + _seconds_between_curves(pack))
                if (pack / STATISTICS).exists() or (pack in due and due[pack] < time.monotonic()):
                    due.pop(pack, None)
                    if mirror_pack(tracker := tracker or Tracker(study), pack):
                        packs.remove(pack)


def _seconds_between_curves(pack: Path) -> float:
    """MLflow takes a call for each network, which must stay cheap beside the training."""
    return 2 + 0.2 * len(members(pack.name))
