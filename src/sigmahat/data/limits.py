"""The most that is read. A study holds its data in memory, in every job."""

MOST_BYTES = 8 * 10**9
MOST_COLUMNS = 20_000
MOST_CLASSES = 1_000
MOST_IMAGES = 1_000_000
MOST_PIXELS = 50_000_000
BYTES_PER_CELL, BYTES_PER_CHARACTER = 32, 4
"""About what a table's cells and their values take."""


def require_room(what: object, size: int, remedy: str = "Use a sample of it.") -> None:
    if size > MOST_BYTES:
        raise MemoryError(
            f"{what} takes {size / 1e9:.1f} GB, and the limit is {MOST_BYTES / 1e9:g} GB. {remedy}"
        )
