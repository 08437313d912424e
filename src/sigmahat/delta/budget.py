"""The memory that a fit or a prediction may use, beyond the model, the data and the result."""

from dataclasses import dataclass

import torch

from sigmahat.core.memory import bytes_allowed, room_for_data

_SCRATCH_PARTS = 8  # one is for chunks of examples, and one of each matrix's for its bands of rows


@dataclass(frozen=True)
class Budget:
    total: int
    """Bytes."""

    @classmethod
    def of(cls, gigabytes: float | None, device: torch.device) -> "Budget":
        if gigabytes is None and device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            return cls((torch.cuda.mem_get_info(device)[0] + cached) // 2)
        return cls(bytes_allowed(gigabytes))

    @property
    def for_chunks(self) -> int:
        return self.total // _SCRATCH_PARTS

    @property
    def for_data(self) -> int:
        """Up to this, a loader's rows are kept in memory."""
        return room_for_data(self.total / 1e9)

    def for_matrix(self, matrices: int) -> "MatrixBudget":
        return MatrixBudget((self.total - self.for_chunks) // matrices)

    @staticmethod
    def needed_for(search_bytes: int, matrices: int) -> int:
        """The total that leaves this much `for_search` to each of the matrices."""
        parts = _SCRATCH_PARTS
        return (search_bytes + 1) * matrices * parts**2 // (parts - 1) ** 2 + parts**2

    def require(self, needed: int, job: str, *ways_out: str) -> None:
        if needed > self.total:
            enough = f"{needed * 1.05 / 1e9:.3g}"
            advice = ", or ".join([*ways_out, f"raise memory_gb to {enough}"])
            raise MemoryError(
                f"{job} needs {needed / 1e9:.3g} GB, and the budget is {self.total / 1e9:.3g} GB. "
                f"{'Either ' + advice if ways_out else advice.capitalize()}."
            )


@dataclass(frozen=True)
class MatrixBudget:
    """One curvature matrix's share, in bytes."""

    total: int

    @property
    def for_bands(self) -> int:
        return self.total // _SCRATCH_PARTS

    @property
    def for_search(self) -> int:
        """The eigensolver's vectors, and the rows or the matrix that it multiplies them by."""
        return self.total - self.for_bands

    @property
    def for_kept_rows(self) -> int:
        """Of `for_search`, until the search needs it."""
        return self.total // 2
