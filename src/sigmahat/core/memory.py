"""What `memory_gb` allows. This needs no torch, as a cluster's jobs request their memory first."""

DEFAULT_GB_ON_CPU = 4.0


def bytes_allowed(memory_gb: float | None) -> int:
    if memory_gb is not None and not memory_gb > 0:
        raise ValueError(f"memory_gb must be positive, not {memory_gb}.")
    return int((memory_gb or DEFAULT_GB_ON_CPU) * 1e9)


def room_for_data(memory_gb: float | None) -> int:
    """The bytes up to which a loader's rows are held in memory: a quarter of the budget."""
    return bytes_allowed(memory_gb) // 4
