"""The mean and standard deviation of arrays or tensors that arrive a few at a time."""

from typing import Any


class RunningSpread:
    """Welford's update: no cancellation, and memory for one value only."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = 0.0
        self._squares: Any = 0.0

    def add(self, value: Any) -> None:
        self._merge(value, 1)

    def add_all(self, values: Any) -> None:
        """Those along the first axis."""
        if (count := values.shape[0]) == 1:
            return self.add(values[0])
        self._merge(mean := values.mean(0), count)
        apart = values - mean
        apart *= apart
        self._squares = apart.sum(0) if self.count == count else self._squares + apart.sum(0)

    def _merge(self, mean: Any, count: int) -> None:
        self.count += count
        if self.count == count:
            self.mean = mean
            self._squares = mean * 0 if count == 1 else 0.0
            return
        step = mean - self.mean
        step *= count / self.count
        self.mean = self.mean + step
        step *= step
        step *= (self.count - count) * self.count / count
        self._squares += step

    def std(self, ddof: int) -> Any:
        return (self._squares / (self.count - ddof)) ** 0.5
