"""Mirror packs while they train, and end the runs that an interruption leaves RUNNING."""

import json
import math
import os
import select
import signal
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from sigmahat.data.checksums import remember_checksums
from sigmahat.study.config.study import Study
from sigmahat.study.job import Job
from sigmahat.study.population import CURVES, STATISTICS
from sigmahat.study.tracking import local_store

if TYPE_CHECKING:
    from sigmahat.study.tracking.tracker import Tracker

_SECONDS_BETWEEN_CURVES = 5


class _Following:
    def __init__(self, study: Study, packs: list[str]) -> None:
        self._study, self._turn = study, local_store.turn(study.name)
        self._turn.acquire()
        # While one of these is untrained, `track` has not begun. From now on it will wait.
        self._packs = [pack for pack in map(Path, packs) if not (pack / STATISTICS).exists()]
        self._due: dict[Path, float] = {}

    @cached_property
    def _tracker(self) -> "Tracker":
        from sigmahat.study.tracking.tracker import Tracker  # slow, and many runs train nothing

        return Tracker(self._study)

    def update(self) -> None:
        try:
            self._packs = [pack for pack in self._packs if not self._mirror(pack)]
        except Exception:  # `track` will make up for it, or explain
            self._packs = []
        if not self._packs:
            self._turn.release()

    def _mirror(self, pack: Path) -> bool:
        now = time.monotonic()
        if (pack / CURVES).exists():
            self._due.setdefault(pack, now + _SECONDS_BETWEEN_CURVES)
        if self._due.get(pack, math.inf) > now and not (pack / STATISTICS).exists():
            return False
        from sigmahat.study.tracking.networks import mirror_pack

        self._due.pop(pack, None)
        return mirror_pack(self._tracker, pack)

    def close(self) -> None:
        if local_store.unfinished(self._study.name).exists():
            with suppress(Exception), self._turn:
                self._tracker.close()


def follow(packs: dict[str, list[str]]) -> None:
    """Until the run ends, however it ends, which closes this process's input."""
    remember_checksums()
    studies = [_Following(Job("track", {"study": name}, "").study, packs[name]) for name in packs]
    while not select.select([sys.stdin], [], [], 0.5)[0]:
        for study in studies:
            study.update()
    for study in studies:
        study.close()


if __name__ == "__main__":
    for interruption in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(interruption, signal.SIG_IGN)
    follow(json.loads(sys.argv[1]))
    os._exit(0)  # unloading MLflow would keep the run waiting
