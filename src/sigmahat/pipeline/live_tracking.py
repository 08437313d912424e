"""A pack in MLflow while it trains."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sigmahat.pipeline import store
from sigmahat.pipeline.plan import Plan, members
from sigmahat.pipeline.tracking import Tracker

_SECONDS_BETWEEN_UPDATES = 5


class _LivePack:
    """No failure here may cost the training."""

    def __init__(self, plan: Plan, population: str, pack: str) -> None:
        self._population, self._pack = population, pack
        self._curves: dict[int, list[float]] = {}
        self._failed, self._updated = store.is_out_of_reach(), time.monotonic()
        self._seconds = 0.0
        self._attempt(lambda: self._open(plan))

    def _attempt(self, action: Callable[[], None]) -> None:
        start = time.perf_counter()
        try:
            if not self._failed:
                action()
        except Exception as error:  # each kind of store has its own errors
            self._failed = True
            print(f"MLflow failed; training goes on, to be logged later: {error}", file=sys.stderr)
        self._seconds += time.perf_counter() - start

    def _open(self, plan: Plan) -> None:
        self._tracker = Tracker(plan)
        self._runs = [self._tracker.member_run(self._population, i) for i in members(self._pack)]
        for run in self._runs:
            if run.info.status != "RUNNING":
                self._tracker.set_status(run, "RUNNING")

    def log_costs(self, step: int, costs: list[float]) -> None:
        self._curves[step] = costs
        if time.monotonic() - self._updated >= _SECONDS_BETWEEN_UPDATES:
            self._attempt(self._flush)
            self._updated = time.monotonic()

    def _flush(self) -> None:
        for position, run in enumerate(self._runs):
            self._tracker.log(run, {step: c[position] for step, c in self._curves.items()}, {})
        self._curves.clear()

    def finish(self) -> None:
        self._attempt(lambda: self._tracker.complete_pack(self._population, self._pack, True))
        print(f"MLflow took {self._seconds:.2f} s", file=sys.stderr)

    def fail(self) -> None:
        def mark() -> None:
            self._flush()
            for run in self._runs:
                self._tracker.set_status(run, "FAILED")

        self._attempt(mark)


@contextmanager
def live_pack(plan: Plan, population: str, pack: str) -> Iterator[Callable[..., None]]:
    """Yield a listener for the members' costs. The block must save the pack before it ends."""
    live = _LivePack(plan, population, pack)
    try:
        yield live.log_costs
    except BaseException:
        live.fail()
        raise
    live.finish()
