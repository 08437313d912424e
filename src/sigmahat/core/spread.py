"""The mean and standard deviation of arrays or tensors that arrive one at a time."""

from typing import Any


class RunningSpread:
    """Welford's update: no cancellation, and memory for one value only."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = 0.0
        self._squares: Any = 0.0

    def add(self, value: Any) -> None:
        self.count += 1
        offset = value - self.mean
        self.mean = self.mean + offset / self.count
        self._squares = self._squares + offset * (value - self.mean)

    def std(self, ddof: int) -> Any:
        return (self._squares / (self.count - ddof)) ** 0.5
