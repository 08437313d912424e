"""The memory that a fit or a prediction may use, beyond the model, the data and the result."""

from dataclasses import dataclass

import torch

DEFAULT_GB_ON_CPU = 4.0


@dataclass(frozen=True)
class Budget:
    total: int
    """Bytes."""

    @classmethod
    def of(cls, gigabytes: float | None, device: torch.device) -> "Budget":
        if gigabytes is None and device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            return cls((torch.cuda.mem_get_info(device)[0] + cached) // 2)
        gigabytes = DEFAULT_GB_ON_CPU if gigabytes is None else gigabytes
        if not gigabytes > 0:
            raise ValueError(f"memory_gb must be positive, not {gigabytes}.")
        return cls(int(gigabytes * 1e9))

    @property
    def for_chunks(self) -> int:
        return self.total // 8

    def for_matrix(self, matrices: int) -> int:
        return (self.total - self.for_chunks) // matrices

    @staticmethod
    def needed_for(solver_bytes: int, matrices: int) -> int:
        """With an eighth set aside for chunks, and an eighth of the rest for bands of rows."""
        return solver_bytes * matrices * 64 // 49 + 64

    def require(self, needed: int, job: str, way_out: str) -> None:
        if needed > self.total:
            raise MemoryError(
                f"{job} needs {needed / 1e9:.3g} GB, and the budget is {self.total / 1e9:.3g} GB. "
                f"Either {way_out}, or raise memory_gb."
            )
